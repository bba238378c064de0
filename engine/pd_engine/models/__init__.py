"""The model families, one to a file, and the list of them. `decoder.py` says what a family is."""

from pd_engine.models.decoder import Family
from pd_engine.models.gemma2 import Gemma2
from pd_engine.models.gemma3 import Gemma3
from pd_engine.models.granite import Granite
from pd_engine.models.granite_moe import GraniteMoe
from pd_engine.models.llama import Llama
from pd_engine.models.mistral import Mistral
from pd_engine.models.olmo2 import Olmo2
from pd_engine.models.phi3 import Phi3
from pd_engine.models.qwen2 import Qwen2
from pd_engine.models.qwen3 import Qwen3
from pd_engine.models.smollm3 import SmolLM3

FAMILIES: dict[str, type[Family]] = {
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "llama": Llama,
    "mistral": Mistral,
    "olmo2": Olmo2,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "smollm3": SmolLM3,
}
"""By the `model_type` of `config.json`."""
