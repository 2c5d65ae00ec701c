"""Runs the distributed tests that ship with PyTorch on rcx, on WORLD_SIZE ranks (3) on the CPU.

usage: torch_suite.py rcx|replaced|gloo [UNITTEST-ARGUMENT...]

`rcx` is the back end of that name, and `replaced` is "gloo" as under `--runtime rcx`. With `gloo`,
rcx takes no part, which shows whether a failure is its own. The package must be importable.
"""

import multiprocessing
import os
import sys
import unittest

MODE = sys.argv.pop(1)
os.environ.update(
    BACKEND="rcx" if MODE == "rcx" else "gloo",
    RCX_RUNTIME="rcx" if MODE == "replaced" else "",
    WORLD_SIZE=os.environ.get("WORLD_SIZE", "3"),
    OMP_NUM_THREADS="1",
    CUDA_VISIBLE_DEVICES="",
)

# The suite reads the variables when it is imported.
import torch._dynamo  # Once here, instead of in every rank
import torch.distributed as dist
from torch.testing._internal.common_distributed import DistTestCases

for feature in "ddp", "subgroup", "plugin":
    DistTestCases.backend_feature[feature].add("rcx")

from torch.testing._internal.distributed import distributed_test as suite


class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        is_custom = MODE == "rcx" and torch.__version__ >= "2.16"
        if is_custom and self._testMethodName == "test_ddp_logging_data_cpu":
            self.skipTest('DDP logs the name "custom" for any back end that is not built in')
        super().setUp()
        # A forked rank need not import PyTorch again.
        self._start_processes(multiprocessing.get_context("fork").Process)

    def run_test(self, name, pipe):
        if MODE != "gloo" and dist.get_debug_level() != dist.DebugLevel.DETAIL:
            with open("/proc/self/maps") as maps:
                assert "librcx.so" in maps.read(), "the group does not run on rcx"
        super().run_test(name, pipe)


unittest.main(defaultTest="Suite")
