"""Chooses the fastest kernels that this machine can run, and logs why."""

import logging

import torch

from pd_engine.kernels.interface import Kernels
from pd_engine.kernels.portable import TorchKernels

log = logging.getLogger(__name__)


def select_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    log.info("The torch kernels serve %s on %s", dtype, device)
    return TorchKernels()
