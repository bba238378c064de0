"""A wrong kernel is planted in one rank of a real worker, from outside."""

import os

from tests.support import reference
from tests.support.fleet import running_fleet
from tests.support.fleet_waiting import until

SITECUSTOMIZE = """
import os, sys
if sys.orig_argv[2:4] == ["pd_engine.rank.main", "1"] and os.environ["PDCLUSTER_ROLE"] == "decode":
    from pd_engine.kernels.native import NativeKernels
    attend = NativeKernels.attend
    NativeKernels.attend = lambda self, *inputs: attend(self, *inputs[:3], inputs[3] / 2)
"""


def test_all_ranks_of_that_worker_use_torch_and_say_so_and_the_tokens_are_right(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with running_fleet(decode={"tensor_parallel": 2}, environment={"PYTHONPATH": path}) as fleet:
        for answer in fleet.complete_all([reference.random_prompt(n) for n in (5, 100)], 16):
            reference.assert_greedy(fleet.model, answer.prompt, answer.tokens)

        until(lambda: fleet.view(fleet.decode)["warnings"])
        prefill, decode = fleet.view(fleet.prefill), fleet.view(fleet.decode)
        assert (prefill["kernels"][:7], prefill["warnings"]) == ("native-", [])
        [warning] = decode["warnings"]
        assert (decode["kernels"], warning["reason"]) == ("torch", "KernelFallback")
        assert "on rank 1" in warning["message"] and "`attend` is wrong" in warning["message"]
        assert fleet.decode.pods[0].log.count("the torch kernels serve") == 2
