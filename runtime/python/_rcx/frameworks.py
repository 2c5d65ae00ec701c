"""Makes the ranks of `rcx run` one job for frameworks that no variable can safely tell so.

The sitecustomize of `rcx run` calls this when a program imports one of them.
"""

from __future__ import annotations

import functools
import os
import warnings
from typing import Any


def adapted(name: str, path: Any, finders: list[Any]) -> Any:
    """Returns the module's spec, with a loader that adapts the module once it has run."""
    specs = (it.find_spec(name, path) for it in finders if hasattr(it, "find_spec"))
    spec = next(filter(None, specs), None)
    if spec is None or "RCX_SIZE" not in os.environ or not hasattr(spec.loader, "exec_module"):
        return spec
    run, adapt = spec.loader.exec_module, _adapt_jax if "jax" in name else _adapt_accelerate

    def exec_module(module: Any) -> None:
        run(module)
        # One loader may serve many modules.
        if module.__name__ == name:
            try:
                adapt(module)
            except AttributeError as error:
                warnings.warn(f"rcx does not know this version of {name}: {error}", stacklevel=1)

    spec.loader.exec_module = exec_module
    return spec


def _adapt_jax(clusters: Any) -> None:
    """JAX knows Open MPI's and Slurm's variables, but those would mislead other libraries."""

    class RcxCluster(clusters.ClusterEnv):  # type: ignore[misc]
        name = "rcx"

        @classmethod
        def is_env_present(cls) -> bool:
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
            return int(os.environ["RCX_RANK"])

        @classmethod
        def get_local_process_id(cls) -> int | None:
            """JAX uses only the GPU of this number. A rank that has its host alone keeps all."""
            gpu = os.environ.get("RCX_DEVICE")
            return None if gpu is None or os.environ["RCX_LOCAL_SIZE"] == "1" else int(gpu)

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
