"""The model families, one to a file, and the list of them. `decoder.py` says what a family is."""

from pd_engine.models.decoder import Family
from pd_engine.models.llama import Llama
from pd_engine.models.mistral import Mistral
from pd_engine.models.olmo2 import Olmo2
from pd_engine.models.qwen2 import Qwen2
from pd_engine.models.qwen3 import Qwen3

FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "olmo2": Olmo2,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}
"""By the `model_type` of `config.json`."""
