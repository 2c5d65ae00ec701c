"""Makes the ranks of `rcx run` one job for frameworks that no variable can safely tell so, and
registers the PyTorch back end.

The sitecustomize of `rcx run` calls this when a program imports one of them.
"""

from __future__ import annotations

import functools
import os
import re
import socket
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from .communicator import world
from .errors import Error
from .pytorch import autoload

# The first of these that is set decides which GPUs a process sees.
_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


def adapted(name: str, path: Any, target: Any, finders: list[Any]) -> Any:
    """Returns the module's spec, with a loader that adapts the module once it has run."""
    specs = (it.find_spec(name, path, target) for it in finders if hasattr(it, "find_spec"))
    spec = next(filter(None, specs), None)
    is_wanted = name == "torch" or "RCX_SIZE" in os.environ
    if spec is not None and is_wanted and hasattr(spec.loader, "exec_module"):
        spec.loader = _AdaptingLoader(spec.loader, _ADAPTERS[name.partition(".")[0]])
    return spec


class _AdaptingLoader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, adapt: Callable[[Any], None]) -> None:
        self._loader, self._adapt = loader, adapt

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        name = module.__name__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        try:
            self._adapt(module)
        except AttributeError as error:
            warnings.warn(f"rcx does not know this version of {name}: {error}", stacklevel=1)


def _own_gpu() -> int | None:
    """Returns the one GPU for a framework that would take all. A rank that has its host alone keeps
    all, and so does one whose program or wrapper has chosen other GPUs than rcx."""
    visible = next((os.environ[name] for name in _VISIBLE_DEVICES if name in os.environ), None)
    gpu = os.environ.get("RCX_DEVICE")
    if gpu is None or os.environ.get("RCX_LOCAL_SIZE") == "1":
        return None
    return int(gpu) if visible == os.environ.get("RCX_DEVICE_LIST") else None


def _adapt_torch(torch: Any) -> None:
    """Does what the wheel's entry point does. An entry point needs a distribution, which
    `pip freeze` would list though nothing can install it."""
    version = [int(it) for it in re.findall(r"\d+", str(getattr(torch, "__version__", "")))[:2]]
    # PyTorch has had these entry points, and this switch, since 2.5.
    if version >= [2, 5] and os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1":
        autoload()


def _adapt_jax(clusters: Any) -> None:
    """JAX knows Open MPI's and Slurm's variables, but those would mislead other libraries."""

    class RcxCluster(clusters.ClusterEnv):  # type: ignore[misc]
        name = "rcx"
        # JAX also asks for a GPU when the program has given everything else.
        has_numbered = False

        @classmethod
        def is_env_present(cls) -> bool:
            cls.has_numbered = False
            return "RCX_SIZE" in os.environ

        @classmethod
        def get_coordinator_address(
            cls, timeout_secs: int | None = None, override_coordinator_port: str | None = None
        ) -> str:
            host = os.environ["MASTER_ADDR"]
            port = override_coordinator_port or os.environ["MASTER_PORT"]
            return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

        @classmethod
        def get_process_count(cls) -> int:
            return int(os.environ["RCX_SIZE"])

        @classmethod
        def get_process_id(cls) -> int:
            cls.has_numbered = True
            return int(os.environ["RCX_RANK"])

        @classmethod
        def get_local_process_id(cls) -> int | None:
            """JAX uses only the GPU of this number, whatever its own options say."""
            options = sys.modules["jax"].config.values
            chosen = {options.get(f"jax_{it}_visible_devices", "all") for it in ("cuda", "rocm")}
            return _own_gpu() if cls.has_numbered and chosen == {"all"} else None

    # JAX takes the first that is present. A job of one rank may be part of another cluster's job.
    if RcxCluster.get_process_count() > 1:
        kinds = clusters.ClusterEnv._cluster_types
        kinds.sort(key=lambda kind: kind is not RcxCluster)


def _adapt_accelerate(state: Any) -> None:
    """Without an accelerator, accelerate runs each rank alone unless it is told to use the CPU.
    ACCELERATE_USE_CPU would also keep it from an accelerator that rcx does not know."""
    choose = state.PartialState._prepare_backend

    @functools.wraps(choose)
    def prepare_backend(self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        chosen = choose(self, cpu, *args, **kwargs)
        is_rank = "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1
        if is_rank and chosen[1] == state.DistributedType.NO and self.default_device.type == "cpu":
            return choose(self, True, *args, **kwargs)
        return chosen

    state.PartialState._prepare_backend = prepare_backend


def _adapt_lightning(module: Any) -> None:
    """Lightning takes its number of processes from `devices` and `num_nodes` alone, so with their
    defaults each rank would train by itself. A program that names its devices keeps them."""
    is_fabric = module.__name__.endswith("fabric.connector")
    connector = module._Connector if is_fabric else module._AcceleratorConnector
    configure = connector._check_device_config_and_set_final_flags

    @functools.wraps(configure)
    def check_device_config(self: Any, devices: Any, num_nodes: int) -> Any:
        if devices == "auto" and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            devices = int(os.environ["LOCAL_WORLD_SIZE"])
            num_nodes = int(os.environ["GROUP_WORLD_SIZE"]) if num_nodes == 1 else num_nodes
        return configure(self, devices=devices, num_nodes=num_nodes)

    connector._check_device_config_and_set_final_flags = check_device_config


def _adapt_tensorflow(module: Any) -> None:
    """Sets TF_CONFIG when a MultiWorkerMirroredStrategy is about to read it. If every rank had it
    from the start, an Estimator or a script that looks for it would act on it too."""
    extended = module.CollectiveAllReduceExtended
    initialize = extended._initialize_strategy

    @functools.wraps(initialize)
    def initialize_strategy(self: Any, cluster_resolver: Any, *args: Any, **kwargs: Any) -> Any:
        has_devices = kwargs.get("devices") or any(args)
        reads_config = type(cluster_resolver).__name__ == "TFConfigClusterResolver"
        is_rank = int(os.environ.get("RCX_SIZE", "1")) > 1
        if is_rank and reads_config and not has_devices and "TF_CONFIG" not in os.environ:
            os.environ["TF_CONFIG"] = _tf_config()
            context, gpu = module.context.context(), _own_gpu()
            gpus = context.list_physical_devices("GPU")
            if gpu is not None and gpu < len(gpus) and context.get_visible_devices("GPU") == gpus:
                context.set_visible_devices([gpus[gpu]], "GPU")
        return initialize(self, cluster_resolver, *args, **kwargs)

    extended._initialize_strategy = initialize_strategy


def _tf_config() -> str:
    """Every rank picks a free port on its own host, and tells the others."""
    import json

    ranks, width = world(), 64
    master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    family, *_, address = socket.getaddrinfo(*master, type=socket.SOCK_DGRAM)[0]
    # Connecting a UDP socket sends nothing, and finds the address that leads to rank 0.
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(address)
        host = route.getsockname()[0]
    # The port stays taken until all ranks have theirs.
    with socket.socket(family) as reserved:
        port = _bind(reserved, (it for it in _allowed_ports() if it != master[1]))
        own = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        table = bytearray(width * ranks.size)
        ranks.all_gather(own.ljust(width).encode(), table)
    task = {"type": "worker", "index": ranks.rank}
    return json.dumps({"cluster": {"worker": table.decode().split()}, "task": task})


def _allowed_ports() -> range:
    """Returns those of `--ports`, or else port 0, which stands for any."""
    limits = [int(it) for it in (os.environ.get("RCX_PORTS") or "0").split("-")]
    return range(limits[0], limits[-1] + 1)


def _bind(reserved: socket.socket, ports: Iterable[int]) -> int:
    for port in ports:
        try:
            reserved.bind(("", port))
        except OSError:
            continue
        return int(reserved.getsockname()[1])
    raise Error("no port is free for TensorFlow; give --ports a wider range")


_ADAPTERS = {
    "accelerate": _adapt_accelerate,
    "jax": _adapt_jax,
    "lightning": _adapt_lightning,
    "lightning_fabric": _adapt_lightning,
    "pytorch_lightning": _adapt_lightning,
    "tensorflow": _adapt_tensorflow,
    "torch": _adapt_torch,
}
