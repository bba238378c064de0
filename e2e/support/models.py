"""The folder of models that pods mount. `python -m e2e.support.models` fills it.

Every node must see it at the path in E2E_MODELS. Pods download nothing, so the tests also pass in a
cluster with no way out.
"""

import os
import shutil
from pathlib import Path

from tests.support import checkpoints, vllm_stand_in

REAL, TINY, OTHER_TINY, LONG_TINY = "smollm", "tiny", "other-tiny", "long-tiny"
LONG_CONTEXT_TOKENS = 32768


def folder() -> Path:
    assert "E2E_MODELS" in os.environ, "set E2E_MODELS to a folder that every node sees"
    return Path(os.environ["E2E_MODELS"])


def fill():
    from huggingface_hub import snapshot_download

    sources = {
        REAL: snapshot_download(checkpoints.REAL_MODEL, allow_patterns=["*.json", "*.safetensors"]),
        TINY: checkpoints.tiny_llama(),
        OTHER_TINY: checkpoints.tiny_llama(seed=1),
        LONG_TINY: checkpoints.tiny_checkpoint(
            "llama", max_position_embeddings=LONG_CONTEXT_TOKENS
        ),
    }
    for name, source in sources.items():
        shutil.rmtree(folder() / name, ignore_errors=True)
        shutil.copytree(source, folder() / name)
    shutil.copy(vllm_stand_in.__file__, folder() / "vllm")
    for path in (folder(), *folder().rglob("*")):  # pods run as another user
        path.chmod(0o755 if path.is_dir() or path.name == "vllm" else 0o644)


if __name__ == "__main__":
    fill()
