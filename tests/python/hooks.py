"""What the sitecustomize of `rcx run` does and leaves alone. Every rank of a job of 2 or more runs
this. TensorFlow is too large for CI, so a module with the names that rcx uses stands in."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import rcx

world = rcx.world()
on_rank_0 = unittest.skipIf(world.rank, "one rank is enough")
STRATEGY = "tensorflow/python/distribute/collective_all_reduce_strategy.py"
SECOND_OF_TWO_GPUS = {
    "RCX_LOCAL_SIZE": "2",
    "RCX_DEVICE": "1",
    "RCX_DEVICE_LIST": "4,5",
    "CUDA_VISIBLE_DEVICES": "4,5",
}


class Hooks(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def python(self, script, **variables):
        command, env = [sys.executable, "-W", "error", "-c", script], os.environ | variables
        run = subprocess.run(command, env=env, cwd=self.folder, capture_output=True, check=False)
        self.assertEqual((run.returncode, run.stderr), (0, b""))
        return run.stdout.decode().strip()

    @on_rank_0
    def test_start_up_imports_nothing_and_lists_no_distribution(self):
        script = "import sys; print(sorted({*sys.modules} - {'sitecustomize'}))"
        self.assertEqual(self.python(script), self.python(script, PYTHONPATH=""))
        script = "from importlib.metadata import *; print(sorted(d.name for d in distributions()))"
        self.assertEqual(self.python(script), self.python(script, PYTHONPATH=""))

    @on_rank_0
    def test_only_a_pytorch_that_loads_back_ends_is_touched(self):
        self.write("torch/__init__.py", "import os; __version__ = os.environ['VERSION']")
        self.write("torch/distributed.py", "print('asked'); is_available = lambda: False")
        # The program has taken rcx off its path.
        script = """import sys
sys.path = [it for it in sys.path if it not in __import__('os').environ['PYTHONPATH'].split(':')]
import torch
print(type(torch.__loader__).__name__)"""
        self.assertEqual(self.python(script, VERSION="2.10.0+cpu"), "asked\nSourceFileLoader")
        self.assertEqual(self.python(script, VERSION="1.13.0"), "SourceFileLoader")
        switched_off = self.python(script, VERSION="2.10.0", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
        self.assertEqual(switched_off, "SourceFileLoader")

    @on_rank_0
    def test_jax_gets_a_gpu_only_if_the_program_has_chosen_nothing(self):
        import jax
        from jax._src.clusters import ClusterEnv

        def gpus(*given, **variables):
            with mock.patch.dict(os.environ, SECOND_OF_TWO_GPUS | variables):
                place = given or (None, None, None)
                return ClusterEnv.auto_detect_unset_distributed_params(*place, None, None, 1)[3]

        self.assertEqual(gpus(), [1])
        self.assertIsNone(gpus("127.0.0.1:1", 2, 1))
        self.assertIsNone(gpus(CUDA_VISIBLE_DEVICES="1"))
        self.assertIsNone(gpus(RCX_LOCAL_SIZE="1"))
        jax.config.update("jax_cuda_visible_devices", "0,1")
        self.assertIsNone(gpus())

    def test_only_a_multi_worker_strategy_gets_tf_config(self):
        self.write(
            STRATEGY,
            """import os, unittest.mock
context = unittest.mock.Mock()
gpus = context.context()
gpus.list_physical_devices.return_value = gpus.get_visible_devices.return_value = ['a', 'b']
class TFConfigClusterResolver: pass
class CollectiveAllReduceExtended:
    def _initialize_strategy(self, cluster_resolver, devices):
        return os.environ.get('TF_CONFIG')""",
        )
        self.enterContext(mock.patch.dict(os.environ, SECOND_OF_TWO_GPUS))
        with mock.patch("sys.path", [str(self.folder), *sys.path]):
            from tensorflow.python.distribute import collective_all_reduce_strategy as module
        start = module.CollectiveAllReduceExtended()._initialize_strategy
        resolver = module.TFConfigClusterResolver()
        self.assertIsNone(start(object(), devices=None))
        self.assertIsNone(start(resolver, devices=["/CPU:0"]))
        with mock.patch.dict(os.environ, TF_CONFIG="{}"):
            self.assertEqual(start(resolver, devices=None), "{}")
        config = json.loads(start(resolver, devices=None))
        module.gpus.set_visible_devices.assert_called_once_with(["b"], "GPU")
        self.assertEqual(config["task"], {"type": "worker", "index": world.rank})
        workers = [it.rsplit(":", 1) for it in config["cluster"]["worker"]]
        self.assertEqual(len({*map(tuple, workers)}), world.size)
        with socket.create_server((workers[world.rank][0], int(workers[world.rank][1]))):
            world.barrier()
            for host, port in workers:
                socket.create_connection((host, int(port))).close()
            world.barrier()


unittest.main()
