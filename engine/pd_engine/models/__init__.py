"""The model families, one to a file, and the list of them. `decoder.py` says what a family is."""

from pd_engine.models.decoder import Family
from pd_engine.models.deepseek import DeepSeekV2, DeepSeekV3
from pd_engine.models.gemma2 import Gemma2
from pd_engine.models.gemma3 import Gemma3
from pd_engine.models.glm4_moe import Glm4Moe
from pd_engine.models.gpt_oss import GptOss
from pd_engine.models.granite import Granite
from pd_engine.models.granite_moe import GraniteMoe
from pd_engine.models.llama import Llama
from pd_engine.models.llama4 import Llama4
from pd_engine.models.mistral import Mistral
from pd_engine.models.mixtral import Mixtral
from pd_engine.models.olmo2 import Olmo2
from pd_engine.models.phi3 import Phi3
from pd_engine.models.qwen2 import Qwen2
from pd_engine.models.qwen2_moe import Qwen2Moe
from pd_engine.models.qwen3 import Qwen3
from pd_engine.models.qwen3_moe import Qwen3Moe
from pd_engine.models.smollm3 import SmolLM3

FAMILIES: dict[str, type[Family]] = {
    "deepseek_v2": DeepSeekV2,
    "deepseek_v3": DeepSeekV3,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "glm4_moe": Glm4Moe,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "kimi_k2": DeepSeekV3,
    "llama": Llama,
    "llama4_text": Llama4,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "olmo2": Olmo2,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen2_moe": Qwen2Moe,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "smollm3": SmolLM3,
}
"""By the `model_type` of `config.json`."""
