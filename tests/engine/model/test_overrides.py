"""`spec.model.configOverrides`, as a worker applies it."""

import json

import pytest

from pd_engine.models.overrides import read_model
from pd_engine.protocol.errors import FatalError
from tests.support import checkpoints, families, reference
from tests.support.ranks import ask, generate, runner_for, settings_for, start, tokens_of


def test_an_override_turns_yarn_on():
    overrides = json.dumps({"rope_parameters": families.YARN})
    runner = runner_for(checkpoints.tiny_qwen3(), config_overrides=overrides)
    prompt = reference.random_prompt(65)
    [samples] = generate(runner.step, [ask(prompt)])

    reference.assert_greedy(families.qwen3_with_yarn(), prompt, tokens_of(samples))
    assert tokens_of(samples) != reference.greedy(checkpoints.tiny_qwen3(), prompt, len(samples))


def test_overrides_enter_the_fingerprint_only_when_there_are_some():
    def fingerprint(overrides):
        return (
            start(checkpoints.tiny_llama(), config_overrides=overrides).report().model.fingerprint
        )

    assert fingerprint("") == fingerprint("{}")
    assert (
        len({fingerprint(text) for text in ("", '{"rms_norm_eps": 1}', '{"rms_norm_eps": 2}')}) == 3
    )


def test_objects_merge_key_by_key_and_null_replaces_a_value():
    overrides = {"rope_parameters": {"rope_type": "linear", "factor": 2}, "sliding_window": None}
    model = checkpoints.tiny_checkpoint("mistral", sliding_window=48)
    files, config = read_model(settings_for(model, config_overrides=json.dumps(overrides)))

    assert files.config()["rope_parameters"] == overrides["rope_parameters"] | {"rope_theta": 1e4}
    assert config.family.windows.of(0) is None


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ('{"rope_scalling": {"factor": 2}}', "configOverrides: rope_scalling.factor has no effect"),
        ('{"rope_parameters": {"factor": 2}}', "rope_parameters.factor has no effect"),
        ('{"rope_theta": 5}', "rope_theta has no effect"),
        ('{"rope_scaling": {"type": "yarn", "factor": 2}}', "put its keys in rope_parameters"),
        ('{"hidden_act": "gelu"}', 'hidden_act = "gelu" is not implemented'),
        ("[]", "InvalidSettings: PDCLUSTER_CONFIG_OVERRIDES must be a JSON object"),
        ("{", "must be a JSON object"),
        pytest.param("[" * 16_000, "must be a JSON object", id="deep"),
        pytest.param(json.dumps({"a": "b" * 16_384}), "at most 16384 bytes", id="long"),
    ],
)
def test_an_override_that_cannot_take_effect_is_refused(overrides, words):
    with pytest.raises(FatalError) as raised:
        read_model(settings_for(checkpoints.tiny_llama(), config_overrides=overrides))
    assert words in str(raised.value)
