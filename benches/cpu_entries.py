"""How rcx, Open MPI, MPICH and Gloo are started, each peer at the settings that may suit it best."""

import contextlib
import os
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from comparison import RCX, ROOT, BenchError, output_of
from turns import SOCKET, Entry

CLUSTER = str(ROOT / "tests/cluster/cluster")
SOURCE = str(ROOT / "benches/cpu_bench.c")
# The peers by their names in install-peers.
PEERS = {"openmpi": "Open MPI", "mpich": "MPICH", "torch": "Gloo"}


def physical_cores() -> int:
    """Counts the cores that this process may use, where hardware threads of one core count once."""
    folder = Path("/sys/devices/system/cpu")
    lists = [folder / f"cpu{cpu}/topology/thread_siblings_list" for cpu in os.sched_getaffinity(0)]
    return len({it.read_text() if it.exists() else it for it in lists})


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

    @property
    def bound_to(self) -> str:
        """What MPI's launchers give each rank of one host that is not crowded."""
        return "core" if self.ranks <= physical_cores() else "hwthread"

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


def unpack_wheel(peers: Path, name: str) -> None:
    """Installs an MPI from PyPI's wheel, if the folder of peers has one. That needs no network."""
    wheel = max(peers.glob(f"{name}-*.whl"), default=None)
    if wheel is None or (peers / name).exists():
        return
    with tempfile.TemporaryDirectory(dir=peers) as folder, zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
        (prefix,), (record,) = Path(folder).glob("*.data/data"), Path(folder).glob("*.dist-info")
        # zipfile keeps no permissions.
        for program in (prefix / "bin").iterdir():
            program.chmod(0o755)
        record.rename(prefix / record.name)
        prefix.rename(peers / name)


class Libraries:
    """Builds the program for each library."""

    def __init__(self, binary: Path, folder: Path, names: list[str]) -> None:
        self.names, mpis = names, [name for name in names if name != "torch"]
        for name in mpis if "RCX_PEERS" in os.environ else []:
            unpack_wheel(Path(os.environ["RCX_PEERS"]), name)
        install = [str(ROOT / "benches/install-peers"), *names]
        self.peers = Path(output_of(install, {}, 1800).rstrip("\n")).resolve()
        self.binary, self.folder = str(binary.resolve()), folder
        output_of([self.binary, "cc", "-O2", "-DWITH_RCX", SOURCE, "-o", f"{folder}/rcx"], {}, 120)
        compiler = os.environ.get("CC", "cc")
        for name in mpis:
            build = [f"{self.peers}/{name}/bin/mpicc", "-O2", SOURCE, "-o", f"{folder}/{name}"]
            build.append(f"-Wl,-rpath,{self.peers}/{name}/lib")
            output_of(build, {"OMPI_CC": compiler, "MPICH_CC": compiler}, 120)

    def versions(self) -> str:
        def version(name: str) -> str:
            package = "pytorch" if name == "torch" else name
            records = [f"conda-meta/{package}-[0-9]*.json", f"{package}-[0-9]*.dist-info"]
            found = [path for it in records for path in sorted((self.peers / name).glob(it))]
            title = "the Gloo of PyTorch" if name == "torch" else PEERS[name]
            return f"{title} {found[0].stem.split('-')[1] if found else '(your own)'}"

        *others, last = map(version, self.names)
        return f"{', '.join(others)} and {last}" if others else last

    def rcx(self, layout: Layout) -> Entry:
        command = [*layout.head(), self.binary, "run", "-n", str(layout.ranks), "--gpus", "none"]
        if layout.hosts > 1:
            command += ["--hosts", layout.host_list()]
        if layout.hosts > 1 and layout.is_crowded:
            # As for the peers: each host would bind its ranks to the cores that the others use too.
            command += ["--bind", "none"]
        return Entry(RCX, "default", [[*command, f"{self.folder}/rcx", SOCKET, *layout.pin()]])

    def rivals(self, layout: Layout) -> list[Entry]:
        entries = {"openmpi": self.open_mpi, "mpich": self.mpich, "torch": self.gloo}
        return [entry for name in self.names for entry in entries[name](layout)]

    def open_mpi(self, layout: Layout) -> list[Entry]:
        prefix = self.peers / "openmpi"
        launch = [*layout.head(), f"{prefix}/bin/mpirun", "--allow-run-as-root"]
        launch += ["-n", str(layout.ranks)]
        common = {"pml": "ob1", "btl": "self,sm,tcp" if layout.hosts > 1 else "self,sm"}
        if layout.hosts > 1:
            launch += ["--prefix", str(prefix), "--host", layout.host_list()]
        if layout.is_crowded or layout.hosts > 1:
            launch += ["--oversubscribe", "--bind-to", "none"]
        else:
            # Above two ranks its default would bind each to a whole NUMA node.
            launch += ["--map-by", layout.bound_to, "--bind-to", layout.bound_to]
            launch += ["--use-hwthread-cpus"] if layout.bound_to == "hwthread" else []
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
            launch += ["-bind-to", layout.bound_to]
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

    def gloo(self, layout: Layout) -> list[Entry]:
        program = [f"{self.peers}/torch/bin/python", str(ROOT / "benches/gloo_bench.py"), SOCKET]
        commands = []
        for host in range(layout.hosts):
            place = [CLUSTER, "on", str(host + 1)] if layout.hosts > 1 else []
            numbers = [layout.ranks, host * layout.per_host, layout.per_host]
            commands.append([*place, *program, *map(str, numbers)])
        device = "eth0" if layout.hosts > 1 else "lo"
        return [Entry("Gloo", "default", commands, {"GLOO_SOCKET_IFNAME": device})]
