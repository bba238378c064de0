"""The model families. Each file says how its family departs from a plain Llama decoder."""

from pd_engine.model.families import llama, mistral, qwen2, qwen3

FAMILIES = {
    "llama": llama.traits,
    "mistral": mistral.traits,
    "qwen2": qwen2.traits,
    "qwen3": qwen3.traits,
}
"""By `model_type`."""
