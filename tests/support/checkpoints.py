"""Tiny seeded checkpoints, written by `transformers` and kept in the temporary directory.

Each has 3 layers, 6 heads and 3 KV heads, so two stages and two tensor ranks split unevenly, three
split evenly, and four replicate a KV head. Attention is sharp and outweighs the embedding, so the
answer depends on every block of the context. The folders are shared: copy one before changing it.
"""

import functools
import hashlib
import json
import os
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

VOCAB_SIZE = 512
CONTEXT_TOKENS = 4096
LAYERS, HEADS, KV_HEADS, HEAD_SIZE = 3, 6, 3, 32
KV_BYTES_PER_TOKEN = LAYERS * KV_HEADS * 2 * HEAD_SIZE * 4
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
BOS, EOS = 0, 2

_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CORPUS = """
The system tells the assistant what the user wants, and the assistant answers in plain words.
A prefill worker computes the prompt, and a decode worker takes the cache over and generates.
Once upon a time there was a lighthouse keeper who counted ships, storms and seagulls every night.
Hello, world! What is the capital of France? One, two, three, four, five, six, seven, eight, nine.
{"name": "weather", "arguments": {"city": "Paris", "days": 12, "metric": true, "note": null}}
Die Straße führt über die Brücke. Le café est déjà fermé. 你好，世界。こんにちは。Привет, мир. 🙂
"""  # noqa: RUF001


def tiny_llama(seed=0) -> Path:
    """Different seeds give different weights of the same shape, with the same tokenizer."""
    return tiny_checkpoint("llama", seed)


def tiny_llama3() -> Path:
    """Llama 3's RoPE scaling, with the output head tied to the embedding."""
    rope = {
        "rope_type": "llama3",
        "rope_theta": 10_000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    }
    return tiny_checkpoint("llama", rope_parameters=rope, tie_word_embeddings=True)


def tiny_qwen2() -> Path:
    return tiny_checkpoint("qwen2")


def tiny_qwen3() -> Path:
    return tiny_checkpoint("qwen3")


def tiny_mistral() -> Path:
    return tiny_checkpoint("mistral", sliding_window=None)


def tiny_olmo2() -> Path:
    return tiny_checkpoint("olmo2")


def tiny_llama_in_several_files() -> Path:
    """The weights of `tiny_llama()`, with an index."""
    return tiny_checkpoint("llama", max_shard_size="400KB")


def tiny_checkpoint(model_type, seed=0, *, max_shard_size="1GB", **config) -> Path:
    """`config` overrides fields of the model's config."""
    recipe = json.dumps([model_type, seed, max_shard_size, config], sort_keys=True)
    folder = cache_folder() / f"{model_type}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=cache_folder()))
        _write_model(draft, model_type, seed, max_shard_size, config)
        _write_tokenizer(draft)
        draft.chmod(0o755)
        try:
            draft.rename(folder)
        except OSError:  # another test process has just built the same one
            shutil.rmtree(draft)
    return folder


@functools.cache
def cache_folder() -> Path:
    """Named after all that its contents depend on, so that it is never stale."""
    inputs = Path(__file__).read_text() + version("transformers") + version("torch")
    key = hashlib.sha256(inputs.encode()).hexdigest()[:12]
    folder = Path(tempfile.gettempdir()) / f"pdcluster-tests-{os.getuid()}-{key}"
    folder.mkdir(exist_ok=True)
    return folder


def _write_model(folder, model_type, seed, max_shard_size, overrides):
    import torch
    import transformers

    fields = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 96,
        "intermediate_size": 160,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_SIZE,
        "max_position_embeddings": CONTEXT_TOKENS,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "tie_word_embeddings": False,
    }
    config = transformers.AutoConfig.for_model(model_type, **fields | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    gains = {"q_proj": 1.5, "k_proj": 1.5, "o_proj": 2.0, "lm_head": 2.0, "embed_tokens": 2.0}
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() == 2:
            parameter.data = noise * gains.get(name.split(".")[-2], 1) / parameter.shape[1] ** 0.5
        else:
            parameter.data = noise * 0.2 + ("norm" in name)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(torch.randn(buffer.shape, generator=generator) * 0.2)
    transformers.utils.logging.disable_progress_bar()
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    generation = {"bos_token_id": BOS, "eos_token_id": EOS}
    (folder / "generation_config.json").write_text(json.dumps(generation))


def _write_tokenizer(folder):
    """Byte-level BPE. With `add_special_tokens` it puts BOS first, so that the choice shows."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    assert tokenizer.get_vocab_size() == VOCAB_SIZE
    bos = SPECIAL_TOKENS[BOS]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": bos,
        "eos_token": SPECIAL_TOKENS[EOS],
        "model_max_length": CONTEXT_TOKENS,
        "chat_template": _CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
