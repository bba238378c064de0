"""The processor, the GPUs and their driver, and what Triton needs in order to compile."""

import platform
from collections.abc import Iterator

import torch

from pd_engine.doctor.check import Check, Context, ok


def checks(context: Context) -> Iterator[Check]:
    yield ok("software", f"Python {platform.python_version()}, torch {torch.__version__}")
