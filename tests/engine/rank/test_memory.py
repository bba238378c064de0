"""A pod gets a cache that fits beside all else that it holds, or is refused at start."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from pd_engine.checkpoint.files import locate
from pd_engine.models.config import parse_config
from pd_engine.protocol.commands import Allocate
from pd_engine.protocol.errors import FatalError
from pd_engine.rank import budget, host_memory
from pd_engine.rank.host_memory import PodMemory
from tests.support import checkpoints
from tests.support.ranks import settings_for, start

MIB = 2**20
FILL_THE_CACHE_AND_RUN_THE_LARGEST_STEPS = """
import re, sys
from pathlib import Path
from pd_engine.protocol.commands import Allocate
from pd_engine.protocol.topology import Shape
from pd_engine.rank import budget, host_memory
from pd_engine.rank.group import Group
from tests.support.ranks import settings_for, start

model, limit = sys.argv[1], int(sys.argv[2])
host_memory.memory_limit = lambda: limit
host_memory.held_by_parent = lambda: 0
startup = start(model, max_context_tokens=512)
blocks = startup.report().blocks
cache = startup.allocate(Allocate(blocks, 0))
cache.blocks.zero_()
budget.profile_run(startup.model, Group(Shape(), 0), startup.grammars, settings_for(model))
kibibytes = dict(re.findall(r"(\\w+):\\s*(\\d+) kB", Path("/proc/self/status").read_text()))
print(blocks * 16, 1024 * (int(kibibytes["VmHWM"]) - int(kibibytes["RssFile"])))
"""


def config_with(**changes):
    return parse_config(locate(str(checkpoints.tiny_llama())).config() | changes)


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 700 * MIB}),
        ("0::/pods/a/b", {"pods/a/b/memory.max": "max", "pods/a/memory.max": 700 * MIB}),
        ("5:cpu:/x\n4:memory:/pods/a", {"memory/memory.limit_in_bytes": 700 * MIB}),
        ("4:memory:/a\n0::/", {"memory/a/memory.limit_in_bytes": 700 * MIB}),
    ],
)
def test_the_limit_is_that_of_the_tightest_cgroup_around_the_process(tmp_path, membership, limits):
    assert host_memory.memory_limit(tmp_path) == psutil.virtual_memory().total
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, content in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert host_memory.memory_limit(tmp_path) == 700 * MIB


def test_a_cpu_gets_a_full_context_and_more_where_that_is_cheap_and_fits():
    def tokens(layers, limit, held=0, host_blocks=0):
        config = config_with(num_hidden_layers=layers)
        pod = PodMemory(limit, held, 0, config.geometry(16).block_bytes)
        return 16 * budget.cpu_blocks(config, 16, pod, host_blocks)

    assert tokens(3, 2**35) >= 16 * 1100
    assert tokens(3000, 2**35) == tokens(3, 2**20) == checkpoints.CONTEXT_TOKENS + 16
    held = 2**35 - 8000 * checkpoints.KV_BYTES_PER_TOKEN
    assert (tokens(3, 2**35, held), tokens(3, 2**35, held, host_blocks=100)) == (8000, 6400)
    assert start(checkpoints.tiny_llama(), kv_cache_tokens=33).report().blocks == 3


def test_a_refusal_adds_up_the_needs_and_says_what_would_fit():
    pod = PodMemory(limit=700 * MIB, held=500 * MIB, reserved=100 * MIB, block_bytes=MIB)
    pod.require_room(100, 16, "shrink it")
    with pytest.raises(FatalError) as raised:
        pod.require_room(101, 16, "shrink it")
    assert str(raised.value) == (
        "OutOfMemory: the KV of 1616 tokens (101 MiB), the loaded processes (500 MiB) and the "
        "largest step (100 MiB) need 701 MiB, and the pod may use 700 MiB; about 1584 tokens fit, "
        "so shrink it"
    )
    with pytest.raises(FatalError, match="no cache fits, so add memory"):
        replace(pod, held=650 * MIB).require_room(1, 16, "shrink it")


@pytest.mark.slow
def test_a_full_cache_and_the_largest_steps_stay_within_the_limit():
    limit = 1000 * MIB
    script = FILL_THE_CACHE_AND_RUN_THE_LARGEST_STEPS
    command = [sys.executable, "-c", script, checkpoints.REAL_MODEL, str(limit)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    output = subprocess.check_output(command, cwd=Path(__file__).parents[3], env=environment)
    tokens, peak = map(int, output.split())
    assert tokens > 512 + 16
    assert 0.8 * limit < peak <= limit


def test_the_weights_of_all_of_a_pods_ranks_must_fit_together(monkeypatch):
    config = config_with(intermediate_size=2**25)  # 108 GiB
    monkeypatch.setattr(host_memory, "memory_limit", lambda: 100 * 2**30)
    budget.require_room_for_weights(config, settings_for("m", tensor_parallel=2, pod_count=2))
    with pytest.raises(FatalError, match=r"OutOfMemory: .* the pod may use 100\.0 GiB"):
        budget.require_room_for_weights(config, settings_for("m", tensor_parallel=2))


def test_weights_beyond_the_memory_are_refused_before_they_are_fetched(tmp_path):
    folder = shutil.copytree(checkpoints.tiny_llama(), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"intermediate_size": 2**36}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").unlink()
    with pytest.raises(FatalError, match=r"OutOfMemory: the pod's weights .* need \d+\.\d GiB"):
        start(folder)


@pytest.mark.parametrize("command", [Allocate(2**36, 0), Allocate(1, 2**36)])
def test_a_cache_beyond_the_memory_is_refused(command):
    with pytest.raises(FatalError, match=r"OutOfMemory: .* lower kvCacheTokens, hostCacheTokens"):
        start(checkpoints.tiny_llama()).allocate(command)


def test_a_failed_allocation_is_explained_and_other_errors_are_not():
    explained = pytest.raises(FatalError, match=r"OutOfMemory: no room for it \(.*\); shrink it")
    with explained, budget.explaining_exhaustion("it", "shrink it"):
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError), budget.explaining_exhaustion("it", "shrink it"):
        torch.empty(-1)
