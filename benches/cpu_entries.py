"""How rcx, Open MPI, MPICH and Gloo are started, each peer at the settings that may suit it best."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from comparison import RCX, ROOT, BenchError, output_of
from turns import SOCKET, Entry

CLUSTER = str(ROOT / "tests/cluster/cluster")
SOURCE = str(ROOT / "benches/cpu_bench.c")


@dataclass(frozen=True)
class Layout:
    hosts: int
    per_host: int

    @property
    def ranks(self) -> int:
        return self.hosts * self.per_host

    @property
    def is_crowded(self) -> bool:
        return self.ranks > len(os.sched_getaffinity(0))

    def host_list(self) -> str:
        return ",".join(f"host{number + 1}:{self.per_host}" for number in range(self.hosts))

    def head(self) -> list[str]:
        """What goes in front of a launcher."""
        return [CLUSTER, "exec"] if self.hosts > 1 else []

    def pin(self) -> list[str]:
        """Launchers cannot know that their hosts share cores, so there the program takes one."""
        return ["pin"] if self.hosts > 1 and not self.is_crowded else []


@contextlib.contextmanager
def cluster(hosts: int) -> Iterator[None]:
    """Hosts that are namespaces of this machine, with TCP over virtual Ethernet between them."""
    if os.geteuid() != 0:
        raise BenchError("several hosts are made of namespaces, which takes root")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CLUSTER_DIR"] = f"{folder}/cluster"
        command, pipe = [CLUSTER, "hold", str(hosts)], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe) as cluster:
            if not (cluster.stdout and cluster.stdout.readline()):
                raise BenchError("the hosts did not start; run scripts/install-test-deps")
            yield


class Libraries:
    """Builds the program for each library."""

    def __init__(self, binary: Path, folder: Path) -> None:
        install = [str(ROOT / "benches/install-peers"), "openmpi", "mpich", "torch"]
        self.peers = Path(output_of(install, {}, 1800).rstrip("\n"))
        self.binary, self.folder = str(binary.resolve()), folder
        output_of([self.binary, "cc", "-O2", "-DWITH_RCX", SOURCE, "-o", f"{folder}/rcx"], {}, 120)
        compiler = os.environ.get("CC", "cc")
        for name in ("openmpi", "mpich"):
            build = [f"{self.peers}/{name}/bin/mpicc", "-O2", SOURCE, "-o", f"{folder}/{name}"]
            build.append(f"-Wl,-rpath,{self.peers}/{name}/lib")
            output_of(build, {"OMPI_CC": compiler, "MPICH_CC": compiler}, 120)

    def versions(self) -> str:
        def version(prefix: str, package: str) -> str:
            found = sorted(self.peers.glob(f"{prefix}/conda-meta/{package}-[0-9]*.json"))
            return found[0].name.split("-")[1] if found else "(your own)"

        return (
            f"Open MPI {version('openmpi', 'openmpi')}, MPICH {version('mpich', 'mpich')} "
            f"and the Gloo of PyTorch {version('torch', 'pytorch')}"
        )

    def rcx(self, layout: Layout) -> Entry:
        command = [*layout.head(), self.binary, "run", "-n", str(layout.ranks), "--gpus", "none"]
        if layout.hosts > 1:
            command += ["--hosts", layout.host_list()]
        return Entry(RCX, "default", [[*command, f"{self.folder}/rcx", SOCKET, *layout.pin()]])

    def rivals(self, layout: Layout) -> list[Entry]:
        return [*self.open_mpi(layout), *self.mpich(layout), self.gloo(layout)]

    def open_mpi(self, layout: Layout) -> list[Entry]:
        prefix = self.peers / "openmpi"
        launch = [*layout.head(), f"{prefix}/bin/mpirun", "--allow-run-as-root"]
        launch += ["-n", str(layout.ranks)]
        common = {"pml": "ob1", "btl": "self,sm,tcp" if layout.hosts > 1 else "self,sm"}
        if layout.hosts > 1:
            launch += ["--prefix", str(prefix), "--host", layout.host_list()]
        if layout.is_crowded or layout.hosts > 1:
            launch += ["--oversubscribe", "--bind-to", "none"]
        if layout.is_crowded:
            common["mpi_yield_when_idle"] = "1"
        tuned = {"coll_tuned_use_dynamic_rules": "1", "coll_tuned_allreduce_algorithm": "5"}
        settings: dict[str, dict[str, str]] = {"default": {}, "segmented ring": tuned}
        if layout.per_host > 1:
            settings["no single copy"] = {"smsc": "^cma,knem,xpmem"}
        if layout.hosts > 1:
            settings["eager"] = {"btl_tcp_eager_limit": str(1 << 20)}
        program = [f"{self.folder}/openmpi", SOCKET, *layout.pin()]

        def command(parameters: dict[str, str]) -> list[str]:
            pairs = (common | parameters).items()
            return [*launch, *(word for pair in pairs for word in ("--mca", *pair)), *program]

        return [Entry("Open MPI", name, [command(it)]) for name, it in settings.items()]

    def mpich(self, layout: Layout) -> list[Entry]:
        launch = [*layout.head(), f"{self.peers}/mpich/bin/mpirun", "-n", str(layout.ranks)]
        device = "eth0" if layout.hosts > 1 else "lo"
        common = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": device, "UCX_NET_DEVICES": device}
        if layout.is_crowded:
            common["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"
            common["MPIR_CVAR_DEFAULT_THREAD_LEVEL"] = "MPI_THREAD_MULTIPLE"
        elif layout.hosts == 1:
            launch += ["-bind-to", "core"]
        settings: dict[str, dict[str, str]] = {"default": {}}
        if layout.hosts > 1:
            launch += ["-hosts", layout.host_list()]
            common["UCX_TLS"] = "self,tcp"
            settings["libfabric"] = {"MPIR_CVAR_CH4_NETMOD": "ofi"}
        else:
            settings["single copy"] = {"MPIR_CVAR_CH4_CMA_ENABLE": "1"}
            settings["point to point"] = {"MPIR_CVAR_NOLOCAL": "1"}
        command = [*launch, f"{self.folder}/mpich", SOCKET, *layout.pin()]
        return [Entry("MPICH", name, [command], common | it) for name, it in settings.items()]

    def gloo(self, layout: Layout) -> Entry:
        program = [f"{self.peers}/torch/bin/python", str(ROOT / "benches/gloo_bench.py"), SOCKET]
        commands = []
        for host in range(layout.hosts):
            place = [CLUSTER, "on", str(host + 1)] if layout.hosts > 1 else []
            numbers = [layout.ranks, host * layout.per_host, layout.per_host]
            commands.append([*place, *program, *map(str, numbers)])
        device = "eth0" if layout.hosts > 1 else "lo"
        return Entry("Gloo", "default", commands, {"GLOO_SOCKET_IFNAME": device})
