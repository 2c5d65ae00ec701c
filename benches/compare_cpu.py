#!/usr/bin/env python3
"""Times a collective on f32 in host memory with rcx, Open MPI and MPICH, on this machine.

Each peer runs at several settings, and its best median counts at each size. Exits with 1 if rcx
is behind the faster peer at any size, and with 2 if something could not be measured.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from comparison import RCX, ROOT, BenchError, Contestant, compare, output_of, release_build, sizes

COLLECTIVES = ["allreduce", "allgather", "reducescatter", "alltoall", "broadcast"]


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collective", nargs="?", choices=COLLECTIVES, default="allreduce")
    parser.add_argument("-n", dest="ranks", type=int, default=2, help="default: 2")
    parser.add_argument("--sizes", type=sizes, default="8,64K,16M", help="default: 8,64K,16M")
    parser.add_argument("--in-place", action="store_true", help="allreduce within one buffer")
    parser.add_argument("--tcp", action="store_true", help="loopback TCP, not shared memory")
    parser.add_argument("--rounds", type=int, default=15, help="default: 15")
    parser.add_argument("--rcx", type=Path, help="default: a release build of this checkout")
    chosen = parser.parse_args()
    if chosen.in_place and chosen.collective != "allreduce":
        parser.error("--in-place is for allreduce")
    if chosen.ranks < 2 or chosen.rounds < 1:
        parser.error("it takes at least 2 ranks and 1 round")
    return chosen


def mpi_bench(prefix: Path, folder: Path, chosen: argparse.Namespace) -> list[str]:
    """Builds the peers' program against one MPI, and gives its command line."""
    program = str(folder / prefix.name)
    compiler = os.environ.get("CC", "cc")
    source = str(ROOT / "benches/mpi_bench.c")
    build = [str(prefix / "bin/mpicc"), "-O2", "-o", program, source, f"-Wl,-rpath,{prefix}/lib"]
    output_of(build, {"OMPI_CC": compiler, "MPICH_CC": compiler}, 120)
    return [program, "inplace" if chosen.in_place else chosen.collective, *map(str, chosen.sizes)]


def oversubscribed(chosen: argparse.Namespace) -> bool:
    return bool(chosen.ranks > len(os.sched_getaffinity(0)))


def open_mpi(prefix: Path, program: list[str], chosen: argparse.Namespace) -> list[Contestant]:
    launch = [str(prefix / "bin/mpirun"), "--allow-run-as-root", "-n", str(chosen.ranks)]
    common = {"pml": "ob1", "btl": "self,tcp" if chosen.tcp else "self,sm"}
    if oversubscribed(chosen):
        launch += ["--oversubscribe", "--bind-to", "none"]
        common["mpi_yield_when_idle"] = "1"
    settings: dict[str, dict[str, str]] = {"default": {}}
    if chosen.tcp:
        common["btl_tcp_if_include"] = "lo"
    else:
        settings["no single copy"] = {"smsc": "^cma,knem,xpmem"}
    if chosen.collective == "allreduce":
        settings["segmented ring"] = {
            "coll_tuned_use_dynamic_rules": "1",
            "coll_tuned_allreduce_algorithm": "segmented_ring",
        }
    return [
        Contestant(
            "Open MPI",
            setting,
            launch + program,
            {f"OMPI_MCA_{key}": value for key, value in (common | parameters).items()},
        )
        for setting, parameters in settings.items()
    ]


def mpich(prefix: Path, program: list[str], chosen: argparse.Namespace) -> list[Contestant]:
    launch = [str(prefix / "bin/mpirun"), "-n", str(chosen.ranks)]
    common = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_NET_DEVICES": "lo"}
    if oversubscribed(chosen):
        common["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"
        common["MPIR_CVAR_DEFAULT_THREAD_LEVEL"] = "MPI_THREAD_MULTIPLE"
    else:
        launch += ["-bind-to", "core"]
    settings: dict[str, dict[str, str]] = {"default": {}}
    if chosen.tcp:
        common |= {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "self,tcp"}
        settings["libfabric"] = {"MPIR_CVAR_CH4_NETMOD": "ofi"}
    else:
        settings["single copy"] = {"MPIR_CVAR_CH4_CMA_ENABLE": "1"}
        settings["point to point"] = {"MPIR_CVAR_NOLOCAL": "1"}
    return [
        Contestant("MPICH", setting, launch + program, common | variables)
        for setting, variables in settings.items()
    ]


def rcx(chosen: argparse.Namespace) -> Contestant:
    binary = (chosen.rcx or release_build()).resolve()
    command = [str(binary), "bench", chosen.collective, "-n", str(chosen.ranks), "--json"]
    command += ["--memory", "host", "--sizes", ",".join(map(str, chosen.sizes))]
    # MPI's broadcast has only one buffer.
    if chosen.in_place or chosen.collective == "broadcast":
        command.append("--in-place")
    if chosen.tcp:
        command.append("--tcp")
    return Contestant(RCX, "default", command)


def main() -> int:
    chosen = options()
    peers = Path(output_of([str(ROOT / "benches/install-peers")], {}, 1800).rstrip("\n"))
    with tempfile.TemporaryDirectory() as folder:
        contestants = [rcx(chosen)]
        for prefix, settings in [(peers / "openmpi", open_mpi), (peers / "mpich", mpich)]:
            contestants += settings(prefix, mpi_bench(prefix, Path(folder), chosen), chosen)
        transport = "TCP" if chosen.tcp else "shared memory"
        print(f"{chosen.collective} of f32, {chosen.ranks} ranks, {transport}\n", flush=True)
        return 0 if compare(contestants, len(chosen.sizes), chosen.rounds) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchError as error:
        print(f"compare_cpu: {error}", file=sys.stderr)
        sys.exit(2)
