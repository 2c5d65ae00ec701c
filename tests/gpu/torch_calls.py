"""Every way in which torch.distributed calls the library, with exact results."""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

# A few words, a ragged size, and one that takes several slices.
COUNTS = [3, 70_001, 3_000_000]


def data(rank: int, count: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Small whole numbers, whose sums every type holds exactly."""
    return ((torch.arange(count, device="cuda") * (rank + 2) + rank) % 7).to(dtype)


def total(ranks: range, count: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.stack([data(rank, count) for rank in ranks]).sum(0).to(dtype)


def same(found: torch.Tensor, expected: torch.Tensor) -> None:
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def place() -> tuple[int, int]:
    return dist.get_rank(), dist.get_world_size()


def imports() -> None:
    """Every NCCL name that PyTorch imports is bound to librcx."""
    libraries = Path(torch.__file__).with_name("lib").glob("*.so")
    listing = subprocess.check_output(["nm", "-Duj", *libraries], text=True)
    names = {name for name in listing.split() if name.startswith("nccl")}
    assert "ncclAllReduce" in names
    process, librcx = ctypes.CDLL(None), ctypes.CDLL("librcx.so")
    for name in names:
        bound, own = (ctypes.cast(it[name], ctypes.c_void_p).value for it in (process, librcx))
        assert bound == own, name


def reductions() -> None:
    rank, size = place()
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    for count in COUNTS:
        for dtype in [*floats, torch.int8, torch.uint8, torch.int32, torch.int64]:
            tensor = data(rank, count, dtype)
            dist.all_reduce(tensor)
            same(tensor, total(range(size), count, dtype))
        everyones = torch.stack([data(it, count) for it in range(size)])
        halved = dist._make_nccl_premul_sum(torch.tensor([0.5], device="cuda"))
        for op, expected in [
            (dist.ReduceOp.MAX, everyones.amax(0)),
            (dist.ReduceOp.MIN, everyones.amin(0)),
            (dist.ReduceOp.PRODUCT, everyones.prod(0)),
            (dist.ReduceOp.AVG, everyones.mean(0)),
            (dist._make_nccl_premul_sum(2.0), everyones.sum(0) * 2),
            (halved, everyones.sum(0) / 2),
        ]:
            tensor = data(rank, count)
            dist.all_reduce(tensor, op)
            torch.testing.assert_close(tensor, expected)

        tensor = data(rank, count)
        dist.reduce(tensor, size - 1)
        same(tensor, everyones.sum(0) if rank == size - 1 else data(rank, count))
        dist.reduce_scatter_tensor(tensor, data(rank, count * size))
        same(tensor, total(range(size), count * size).chunk(size)[rank])

    tensors = [data(rank, count) for count in range(1, 4000, 80)]
    with dist._coalescing_manager():
        for tensor in tensors:
            dist.all_reduce(tensor)
    for tensor in tensors:
        same(tensor, total(range(size), len(tensor)))


def moves() -> None:
    rank, size = place()
    for count in COUNTS:
        everyones = [data(it, count) for it in range(size)]
        tensor = data(rank, count)
        dist.broadcast(tensor, 1)
        same(tensor, everyones[1])
        whole = torch.zeros(count * size, device="cuda")
        dist.all_gather_into_tensor(whole, data(rank, count))
        same(whole, torch.cat(everyones))
        dist.scatter(tensor, everyones if rank == 0 else None, 0)
        same(tensor, everyones[rank])
        parts = [torch.zeros_like(tensor) for _ in range(size)]
        dist.gather(tensor, parts if rank == 1 else None, 1)
        if rank == 1:
            same(torch.cat(parts), whole)

    uneven = [torch.zeros(it * 1000 + 1, device="cuda") for it in range(size)]
    dist.all_gather(uneven, data(rank, rank * 1000 + 1))
    same(torch.cat(uneven), torch.cat([data(it, it * 1000 + 1) for it in range(size)]))
    names = [""] * size
    dist.all_gather_object(names, "x" * rank)
    assert names == ["x" * it for it in range(size)]
    dist.barrier()


def all_to_all() -> None:
    rank, size = place()
    for count in COUNTS:
        output = torch.zeros(count * size, device="cuda")
        dist.all_to_all_single(output, data(rank, count * size))
        same(output, torch.cat([data(it, count * size).chunk(size)[rank] for it in range(size)]))

        # As a mixture of experts routes tokens, with nothing for some.
        def piece(sender: int, receiver: int, count: int = count) -> torch.Tensor:
            return data(sender * size + receiver, (sender + 2 * receiver) % 3 * count)

        given, expected = (
            [piece(rank, it) for it in range(size)],
            [piece(it, rank) for it in range(size)],
        )
        output = torch.zeros_like(torch.cat(expected))
        dist.all_to_all_single(output, torch.cat(given), [*map(len, expected)], [*map(len, given)])
        same(output, torch.cat(expected))
        outputs = [torch.zeros_like(it) for it in expected]
        dist.all_to_all(outputs, given)
        same(torch.cat(outputs), torch.cat(expected))


def messages() -> None:
    rank, size = place()
    after, before = (rank + 1) % size, (rank - 1) % size
    for counts in [COUNTS, list(range(1, 60_000, 1000))]:
        received = [torch.zeros(count, device="cuda") for count in counts]
        batch = [dist.P2POp(dist.isend, data(rank, count), after) for count in counts]
        batch += [dist.P2POp(dist.irecv, tensor, before) for tensor in received]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        for tensor in received:
            same(tensor, data(before, len(tensor)))

    # A pipeline, whose calls are not batched.
    for count in COUNTS:
        tensor = torch.zeros(count, device="cuda")
        if rank > 0:
            dist.recv(tensor, before)
        tensor += data(rank, count)
        if rank < size - 1:
            dist.send(tensor, after)
        same(tensor, total(range(rank + 1), count))


def subgroups() -> None:
    rank, size = place()
    for members in [range(0, size, 2), range(1, size, 2), range(size - 2, size)]:
        group = dist.new_group(list(members))
        if rank in members:
            tensor = data(rank, 70_001)
            dist.all_reduce(tensor, group=group)
            same(tensor, total(members, 70_001))
            dist.destroy_process_group(group)


def streams() -> None:
    """Several communicators are busy at once, each on a stream of its own beside other kernels."""
    rank, size = place()
    lanes = [(dist.new_group(), torch.cuda.Stream(), count) for count in COUNTS]
    matrix = torch.ones(2048, 2048, device="cuda")
    results = []
    # Loading a kernel waits for running ones, so the first round takes one lane at a time.
    for turn in range(20):
        for group, stream, count in lanes:
            stream.wait_stream(torch.cuda.default_stream())
            with torch.cuda.stream(stream):
                tensor = data(rank, count) * (matrix @ matrix)[0, 0] + turn
                dist.all_reduce(tensor, group=group)
                results.append((tensor, turn))
            if turn == 0:
                torch.cuda.synchronize()
    torch.cuda.synchronize()
    for tensor, turn in results:
        same(tensor, total(range(size), len(tensor)) * 2048 + turn * size)
    for group, _, _ in lanes:
        dist.destroy_process_group(group)


def graphs() -> None:
    """Two graphs are replayed in an uneven order, between other calls."""
    rank, size = place()

    def step(given: torch.Tensor) -> torch.Tensor:
        summed = given * 2
        dist.all_reduce(summed)
        gathered = given.new_empty(len(given) * size)
        dist.all_gather_into_tensor(gathered, summed + rank)
        mixed = torch.empty_like(gathered)
        dist.all_to_all_single(mixed, gathered + rank)
        dist.reduce_scatter_tensor(summed, mixed)
        return summed

    captured = []
    for count in COUNTS[1:]:
        given, graph = data(rank, count), torch.cuda.CUDAGraph()
        step(given)
        with torch.cuda.graph(graph):
            captured.append((graph, given, step(given)))
    for turn, choice in enumerate([0, 1, 1, 0, 0, 0, 1, 0]):
        graph, given, output = captured[choice]
        given.copy_(data(rank, len(given)) + turn)
        graph.replay()
        summed = (total(range(size), len(given)) + turn * size) * 2
        same(output, (summed + rank) * size + sum(range(size)))
        if turn % 3 == 0:
            same(step(given), output)


@contextmanager
def zero_copy_group() -> Iterator[dist.ProcessGroup]:
    """A new group, one of whose calls must take the zero-copy path. Rank 0 logs that at its end."""
    group = dist.new_group()
    dist.barrier(group)
    yield group
    torch.cuda.synchronize()
    with tempfile.TemporaryFile("w+") as log, patch.dict(os.environ, RCX_DEBUG="info"):
        original = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            dist.destroy_process_group(group)
        finally:
            os.dup2(original, 2)
            os.close(original)
        log.seek(0)
        text = log.read()
    assert dist.get_rank() > 0 or "to take the zero-copy path" in text, text


def backend_of(group: dist.ProcessGroup) -> "dist._Backend":
    return group._get_backend(torch.device("cuda", torch.cuda.current_device()))


def library_pool(group: dist.ProcessGroup) -> torch.cuda.MemPool:
    """Some PyTorch versions offer ncclMemAlloc only on GPUs with multicast."""
    try:
        return torch.cuda.MemPool(backend_of(group).mem_allocator)
    except RuntimeError:
        # A pluggable allocator passes more arguments, and wants the address as the result.
        source = """
            int ncclMemAlloc(void **, unsigned long), ncclMemFree(void *);
            void *allocate(unsigned long size) { void *it = 0; ncclMemAlloc(&it, size); return it; }
            void release(void *it) { ncclMemFree(it); }
        """
        with tempfile.TemporaryDirectory() as folder:
            library = f"{folder}/allocator.so"
            build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
            subprocess.run(build, input=source, text=True, check=True)
            allocator = torch.cuda.CUDAPluggableAllocator(library, "allocate", "release")
        return torch.cuda.MemPool(allocator.allocator())


def registered() -> None:
    """A registered pool's tensors take the zero-copy path."""
    rank, size = place()
    with zero_copy_group() as group:
        pool = library_pool(group)
        with torch.cuda.use_mem_pool(pool):
            tensor = torch.empty(COUNTS[-1], device="cuda")
        backend_of(group).register_mem_pool(pool)
        dist.all_reduce(tensor.copy_(data(rank, len(tensor))), group=group)
        same(tensor, total(range(size), len(tensor)))
        backend_of(group).deregister_mem_pool(pool)


def registered_graph() -> None:
    """So they do in a graph."""
    rank, size = place()
    with zero_copy_group() as group:
        pool, graph = library_pool(group), torch.cuda.CUDAGraph()
        with torch.cuda.use_mem_pool(pool):
            tensor = torch.empty(COUNTS[-1], device="cuda")
        with torch.cuda.graph(graph):
            dist.all_reduce(tensor, group=group)
        for turn in range(3):
            tensor.copy_(data(rank, len(tensor)) + turn)
            graph.replay()
            same(tensor, total(range(size), len(tensor)) + turn * size)
        graph.reset()


def expandable() -> None:
    """The other cases' tensors did lie in expandable segments. One that spans several handles takes
    the zero-copy path once it is registered, and is right after PyTorch has remapped it."""
    rank, size = place()
    count, librcx = 30_000_000, ctypes.CDLL("librcx.so")
    with zero_copy_group() as group:
        tensor, handle = data(rank, count), ctypes.c_void_p()
        assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
        # PyTorch itself does not register the default pool in this mode.
        comm, start = map(ctypes.c_void_p, (backend_of(group)._comm_ptr(), tensor.data_ptr()))
        length = ctypes.c_size_t(tensor.nbytes)
        assert librcx.ncclCommRegister(comm, start, length, ctypes.byref(handle)) == 0
        for turn in range(2):
            if turn:
                del tensor
                torch.cuda.empty_cache()
                tensor = data(rank, count).add_(1)
            dist.all_reduce(tensor, group=group)
            same(tensor, total(range(size), count) + turn * size)


CASES = [
    imports,
    reductions,
    moves,
    all_to_all,
    messages,
    subgroups,
    streams,
    graphs,
    registered,
    registered_graph,
    expandable,
]
