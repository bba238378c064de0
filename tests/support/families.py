"""Seeded checkpoints that each depend on options which Llama's defaults would get wrong."""

import hashlib
import shutil
import tempfile
from pathlib import Path

from tests.support import mixtures
from tests.support.checkpoints import cache_folder, tiny_checkpoint, tiny_llama, tiny_mistral

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 48}
WINDOW = 21
"""It is no multiple of a block, and the tests' prompts go far past it."""
_WINDOWED = {"use_sliding_window": True, "sliding_window": WINDOW}
_GEMMA = {"sliding_window": WINDOW, "query_pre_attn_scalar": 168, "pad_token_id": None}


def qwen3_with_yarn() -> Path:
    """It has the weights of `tiny_qwen3()`."""
    return tiny_checkpoint("qwen3", rope_parameters=dict(YARN))


def smollm3() -> Path:
    """The middle layer, which is the last of the first pipeline stage, does not rotate.

    It alone has the window.
    """
    return tiny_checkpoint(
        "smollm3",
        no_rope_layer_interval=2,
        tie_word_embeddings=True,
        pad_token_id=None,
        **_WINDOWED,
    )


def granite() -> Path:
    """The epsilon is large enough to matter, since the residual multiplier changes it."""
    return tiny_checkpoint(
        "granite",
        embedding_multiplier=3,
        attention_multiplier=0.11,
        residual_multiplier=0.22,
        logits_scaling=1.7,
        rms_norm_eps=0.01,
        attention_bias=True,
        tie_word_embeddings=True,
    )


def phi4_mini() -> Path:
    """Every test's sequence is past its 4 original positions, where the long factors apply."""
    return _phi3(original=4, share=0.75, window=WINDOW, factor=2.0)


def phi3_with_64_original_positions() -> Path:
    return _phi3(original=64, share=1.0)


def mistral3() -> Path:
    return _wrapped("mistral3", tiny_mistral(), {"model_type": "pixtral", "head_dim": 8})


def llava() -> Path:
    return _wrapped("llava", tiny_llama(), {"model_type": "clip_vision_model"})


def mistral_with_a_window() -> Path:
    return tiny_checkpoint("mistral", sliding_window=WINDOW)


def qwen2_with_a_window() -> Path:
    """The first layer has none."""
    return tiny_checkpoint("qwen2", max_window_layers=1, **_WINDOWED)


def gemma2() -> Path:
    """Both caps are low enough to bend most scores and logits."""
    caps = {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 7.0}
    return tiny_checkpoint("gemma2", **_GEMMA, **caps, tie_word_embeddings=True)


def gemma3() -> Path:
    """In its multimodal wrapper. The middle layer sees everything, and has another RoPE."""
    rope = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}}
    text = tiny_checkpoint("gemma3_text", **_GEMMA, sliding_window_pattern=2, rope_parameters=rope)
    return _wrapped("gemma3", text, {"model_type": "siglip_vision_model"})


ALL = [qwen3_with_yarn, smollm3, granite, phi4_mini, mistral3, llava]
ALL += [mistral_with_a_window, qwen2_with_a_window, gemma2, gemma3]
ALL += mixtures.ALL


def _phi3(original, share, window=None, **more):
    pairs = range(int(16 * share))
    rope = {
        "rope_type": "longrope",
        "partial_rotary_factor": share,
        "short_factor": [1 + pair / 10 for pair in pairs],
        "long_factor": [1.5 + pair for pair in pairs],
    }
    return tiny_checkpoint(
        "phi3",
        hidden_size=192,
        rope_parameters=rope | more,
        original_max_position_embeddings=original,
        sliding_window=window,
        pad_token_id=None,
    )


def _wrapped(model_type, text_folder, vision):
    """The text model of `text_folder`, beside a tiny vision tower."""
    key = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
    folder = cache_folder() / f"{model_type}-{key}"
    if folder.exists():
        return folder
    import transformers

    text = transformers.AutoModelForCausalLM.from_pretrained(text_folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 28, "patch_size": 14}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text.config.to_dict(),
        vision_config=vision | sizes | {"num_hidden_layers": 1, "num_attention_heads": 1},
        tie_word_embeddings=False,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    draft = Path(tempfile.mkdtemp(dir=cache_folder()))
    model.save_pretrained(draft)
    for path in text_folder.glob("tokenizer*"):
        shutil.copy(path, draft)
    try:
        draft.rename(folder)
    except OSError:  # another test process has just built the same one
        shutil.rmtree(draft)
    return folder
