"""Seeded mixtures of experts. No number of experts divides among two ranks, and no window is whole
blocks. `transformers` saves them under the tensor names that the published checkpoints have."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from tests.support.checkpoints import HEADS, LAYERS, cache_folder, tiny_checkpoint

_LATENT = {
    "num_key_value_heads": HEADS,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 12,
    "head_dim": 12,
    "v_head_dim": 20,
    "moe_intermediate_size": 28,
    "first_k_dense_replace": 1,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 48}


def mixtral() -> Path:
    """Four ranks outnumber its experts."""
    return tiny_checkpoint("mixtral", num_local_experts=3, intermediate_size=44, sliding_window=37)


def qwen2_moe() -> Path:
    return tiny_checkpoint(
        "qwen2_moe",
        num_experts=7,
        num_experts_per_tok=3,
        moe_intermediate_size=24,
        shared_expert_intermediate_size=50,
        mlp_only_layers=[1],
        use_sliding_window=True,
        sliding_window=21,
        max_window_layers=2,
    )


def qwen3_moe() -> Path:
    return tiny_checkpoint(
        "qwen3_moe",
        num_experts=9,
        num_experts_per_tok=4,
        moe_intermediate_size=24,
        norm_topk_prob=True,
        decoder_sparse_step=2,
    )


def granite_moe() -> Path:
    return tiny_checkpoint(
        "granitemoe",
        num_local_experts=5,
        intermediate_size=40,
        embedding_multiplier=3,
        attention_multiplier=0.11,
        residual_multiplier=0.22,
        logits_scaling=1.7,
        tie_word_embeddings=True,
    )


def glm4_moe() -> Path:
    return tiny_checkpoint(
        "glm4_moe",
        n_routed_experts=7,
        num_experts_per_tok=3,
        moe_intermediate_size=24,
        routed_scaling_factor=1.5,
        norm_topk_prob=False,
        attention_bias=True,
        use_qk_norm=True,
    )


def gpt_oss() -> Path:
    """Four ranks outnumber its experts, and its limit is low enough to clamp often."""
    return tiny_checkpoint(
        "gpt_oss",
        num_local_experts=3,
        num_experts_per_tok=2,
        intermediate_size=40,
        sliding_window=21,
        swiglu_limit=1.5,
        rope_parameters=_YARN | {"truncate": False},
    )


def deepseek_v2() -> Path:
    """As V2-Lite, its queries have no latent. As V2, it limits a token to some groups of experts."""
    return tiny_checkpoint(
        "deepseek_v2",
        **_LATENT,
        q_lora_rank=None,
        n_routed_experts=9,
        num_experts_per_tok=3,
        topk_method="group_limited_greedy",
        n_group=3,
        topk_group=2,
        routed_scaling_factor=3.0,
        rope_parameters=_YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    )


def deepseek_v3() -> Path:
    return tiny_checkpoint(
        "deepseek_v3",
        **_LATENT,
        q_lora_rank=56,
        n_routed_experts=15,
        num_experts_per_tok=4,
        n_group=5,
        topk_group=2,
        rope_parameters=_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    )


def llama4_text() -> Path:
    """The middle layer is dense and does not rotate. As in Scout, RoPE's two factors are equal."""
    rope = {"factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0}
    return tiny_checkpoint(
        "llama4_text",
        num_local_experts=5,
        intermediate_size=40,
        intermediate_size_mlp=70,
        moe_layers=[0, 2],
        no_rope_layer_interval=2,
        attention_chunk_size=21,
        floor_scale=24,
        rope_parameters=rope | {"rope_type": "llama3", "original_max_position_embeddings": 64},
    )


def llama4() -> Path:
    """`llama4_text()` beside a tiny vision tower."""

    def write(folder):
        import transformers

        text = transformers.AutoModelForCausalLM.from_pretrained(llama4_text())
        sizes = ["hidden_size", "intermediate_size", "vision_output_dim", "projector_input_dim"]
        vision = dict.fromkeys([*sizes, "projector_output_dim"], 8) | {"image_size": 28}
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.Llama4Config(text_config=text.config.to_dict(), vision_config=vision)
        model = transformers.Llama4ForConditionalGeneration(config)
        model.language_model.load_state_dict(text.state_dict())
        model.save_pretrained(folder)

    return _derived("llama4", llama4_text(), write)


def kimi_k2() -> Path:
    """`deepseek_v3()` under Kimi's name, with a layer for multi-token prediction that nothing reads."""

    def write(folder):
        from safetensors.torch import load_file, save_file

        tensors = load_file(folder / "model.safetensors")
        for name in "eh_proj.weight", "mlp.experts.0.up_proj.weight", "shared_head.norm.weight":
            tensors[f"model.layers.{LAYERS}.{name}"] = tensors["model.norm.weight"].clone()
        save_file(tensors, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text()) | {"model_type": "kimi_k2"}
        (folder / "config.json").write_text(json.dumps(config))

    return _derived("kimi_k2", deepseek_v3(), write)


ALL = [
    mixtral,
    qwen2_moe,
    qwen3_moe,
    granite_moe,
    glm4_moe,
    gpt_oss,
    deepseek_v2,
    deepseek_v3,
    llama4,
]


def _derived(name, source, write):
    """A copy of the folder `source`, which `write` then changes."""
    key = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
    folder = cache_folder() / f"{name}-{key}"
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=cache_folder()))
        write(shutil.copytree(source, draft, dirs_exist_ok=True))
        try:
            draft.rename(folder)
        except OSError:  # another test process has just built the same one
            shutil.rmtree(draft)
    return folder
