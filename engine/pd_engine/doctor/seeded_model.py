"""Writes a checkpoint with random weights, and a tokenizer for it, so that nothing is downloaded."""

import hashlib
import itertools
import json
import random
import shutil
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pd_engine.doctor.check import CheckError, Context

TIE = 1.0
"""Tokens whose logprobs are this close may come out in either order in bfloat16. With 32 layers,
rounding moves a choice by about 0.2, one wrong block of KV by about 5, and a wrong prompt by 10."""

_SPECIAL_TOKENS = ["<s>", "</s>"]
_GAINS = {"q_proj": 1.25, "k_proj": 1.25, "lm_head": 2.0}
"""Attention is sharp enough that one wrong block of KV changes the tokens. Sharper attention, or a
stronger one, would amplify rounding from layer to layer or give every position the same token."""

Shapes = dict[str, tuple[int, ...]]


def seeded_model(context: Context, config: dict[str, Any]) -> Path:
    """Returns the model's folder. It is written once, by the first stage that asks for it."""
    key = hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:12]
    folder = context.folder / f"model-{key}"
    if (folder / "config.json").exists():
        return folder
    shutil.rmtree(folder, ignore_errors=True)  # A stage may have been killed while it wrote here.
    folder.mkdir()
    files = dict(_files(config))
    dtype = getattr(torch, config["dtype"])
    size = dtype.itemsize * sum(torch.Size(s).numel() for f in files.values() for s in f.values())
    if size > (free := shutil.disk_usage(folder).free):
        raise CheckError(
            f"the seeded model needs {size / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f} GB free",
            "set TMPDIR to a folder with more room",
        )
    generator = torch.Generator(context.device).manual_seed(0)
    for file, shapes in files.items():
        tensors = {name: _random(name, s, generator).to(dtype).cpu() for name, s in shapes.items()}
        save_file(tensors, folder / file, {"format": "pt"})
    torch.cuda.empty_cache()  # Workers in other processes are about to need the GPU.
    weight_map = {name: file for file, shapes in files.items() for name in shapes}
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    _tokenizer(config["vocab_size"]).save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def random_prompt(config: dict[str, Any], length: int, seed: int = 0) -> list[int]:
    chance = random.Random(f"{length} {seed}")
    return chance.choices(range(len(_SPECIAL_TOKENS), config["vocab_size"]), k=length)


def _files(config: dict[str, Any]) -> Iterator[tuple[str, Shapes]]:
    """One file a layer, so that only one layer at a time is in memory."""
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    ends: Shapes = {
        "model.embed_tokens.weight": (config["vocab_size"], hidden),
        "model.norm.weight": (hidden,),
    }
    if not config["tie_word_embeddings"]:
        ends["lm_head.weight"] = (config["vocab_size"], hidden)
    yield "ends.safetensors", ends

    layer: Shapes = {
        "input_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (queries, hidden),
        "self_attn.k_proj.weight": (keys, hidden),
        "self_attn.v_proj.weight": (keys, hidden),
        "self_attn.o_proj.weight": (hidden, queries),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }
    if config["model_type"] == "qwen2":
        widths = {"q": queries, "k": keys, "v": keys}
        layer |= {f"self_attn.{part}_proj.bias": (width,) for part, width in widths.items()}
    if config["model_type"] == "qwen3":
        layer |= {f"self_attn.{part}_norm.weight": (head,) for part in "qk"}
    for number in range(config["num_hidden_layers"]):
        named = {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
        yield f"layer-{number}.safetensors", named


def _random(name: str, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """Norms and biases are random too, since ones and zeros would hide a mistake in their use."""
    noise = torch.randn(shape, generator=generator, device=generator.device)
    if len(shape) == 1:
        return noise.mul_(0.2).add_(int("norm" in name))
    return noise.mul_(_GAINS.get(name.split(".")[-2], 1) / shape[1] ** 0.5)


def _tokenizer(vocab_size: int) -> Tokenizer:
    """Byte-level BPE, whose longer tokens are the words of two letters, then three, and so on."""
    tokens = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    every_word = (
        "".join(letters)
        for length in itertools.count(2)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    words = list(itertools.islice(every_word, vocab_size - len(tokens)))
    vocabulary = {token: number for number, token in enumerate(tokens + words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    return tokenizer
