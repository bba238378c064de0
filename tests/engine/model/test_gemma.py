"""Gemma's published configs leave most keys to their defaults, and name RoPE's in an older way."""

import copy

import pytest
import torch
from transformers import AutoConfig
from transformers.models.gemma3.modeling_gemma3 import Gemma3RotaryEmbedding

from pd_engine.models.config import parse_config
from pd_engine.protocol.errors import FatalError

LINEAR = {"rope_type": "linear", "factor": 8.0}


@pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text"])
def test_the_defaults_are_those_of_transformers(model_type):
    ours, theirs = parse_config({"model_type": model_type}), AutoConfig.for_model(model_type)
    stated = parse_config(theirs.to_dict())
    windows = [ours.family.windows.of(number) for number in range(ours.layers)]

    assert ours.family.adjust(ours).__dict__ | {"family": None} == (
        stated.family.adjust(stated).__dict__ | {"family": None}
    )
    assert [window and window.size for window in windows] == [
        theirs.sliding_window if kind == "sliding_attention" else None
        for kind in theirs.layer_types
    ]


@pytest.mark.parametrize(
    "change",
    [{"rope_scaling": LINEAR}, {"rope_theta": 5e5, "rope_local_base_freq": 777.0}],
    ids=["scaled", "both thetas"],
)
def test_each_type_of_layer_has_the_table_of_transformers(change):
    fields = {"model_type": "gemma3_text"} | change
    theirs = Gemma3RotaryEmbedding(AutoConfig.for_model(**copy.deepcopy(fields)))
    config = parse_config(fields)
    ropes = {"full_attention": config.rope, "sliding_attention": config.family.windowed_rope}
    for kind, rope in ropes.items():
        cos, sin = theirs(torch.empty(0), torch.arange(500)[None], kind)
        assert torch.equal(rope.table(500), torch.cat([cos[0, :, :128], sin[0, :, :128]], dim=1))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_activation": "silu"}, "hidden_activation = "),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention = true"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping = 50"),
        ({"rope_parameters": {"factor": 2}}, "rope_parameters.factor = 2 is not implemented"),
        ({"sliding_window": None}, "sliding_window = null is invalid"),
    ],
)
def test_what_gemma_3_does_not_implement_is_refused_by_name(change, words):
    with pytest.raises(FatalError, match=words):
        parse_config({"model_type": "gemma3_text"} | change)
