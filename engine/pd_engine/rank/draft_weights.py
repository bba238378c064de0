"""The draft model's checkpoint. Only the sampling rank downloads it, and it loads it unsharded."""

import torch

from pd_engine.checkpoint.files import ModelFiles
from pd_engine.checkpoint.fingerprint import fingerprint
from pd_engine.checkpoint.tensors import Checkpoint
from pd_engine.kernels.interface import Kernels
from pd_engine.models.config import ModelConfig, partition_of, refuse_unused
from pd_engine.models.draft import naming_the_draft
from pd_engine.models.model import Model, load_model
from pd_engine.protocol.topology import Shape


class DraftWeights:
    def __init__(self, files: ModelFiles, config: ModelConfig) -> None:
        self.config, self.partition = config, partition_of(config, Shape(), 0)
        with naming_the_draft():
            self._checkpoint = checkpoint = Checkpoint(files.weights())
            refuse_unused(checkpoint, config)
            from_hub = bool(files.commit)
            self.fingerprint = fingerprint(checkpoint, files.assets(), config.variant, from_hub)

    def load(self, kernels: Kernels, device: torch.device) -> Model:
        with naming_the_draft():
            return load_model(
                self.config, self.partition, self._checkpoint, kernels, device, lambda x: x
            )
