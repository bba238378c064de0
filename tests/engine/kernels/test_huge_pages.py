import gc
from pathlib import Path

import pytest
import torch

from pd_engine.kernels.huge_pages import HugePages


def flags_of_the_mapping_at(address):
    inside = False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):
            start, end = (int(edge, 16) for edge in first.split("-"))
            inside = start <= address < end
        elif inside and first == "VmFlags:":
            return rest
    return []


def test_tensors_are_aligned_apart_and_outlive_their_source():
    pages = HugePages()
    shapes = [(3, 5), (0, 7), (1, 1), (5000, 4000), (3, 5), (9000, 4000), (2, 2)]
    tensors = [pages.empty(*shape, torch.bfloat16).fill_(n) for n, shape in enumerate(shapes)]
    del pages
    gc.collect()
    for n, (shape, tensor) in enumerate(zip(shapes, tensors, strict=True)):
        assert (tensor.shape, tensor.data_ptr() % 64) == (shape, 0)
        assert (tensor == n).all()


def test_huge_pages_are_asked_for_where_linux_has_them():
    tensor = HugePages().empty(4, 4, torch.float32)
    offered = Path("/sys/kernel/mm/transparent_hugepage").exists()
    assert ("hg" in flags_of_the_mapping_at(tensor.data_ptr())) == offered


def test_too_much_is_a_lack_of_memory():
    with pytest.raises(MemoryError, match="cannot map"):
        HugePages().empty(1 << 30, 1 << 30, torch.float32)
