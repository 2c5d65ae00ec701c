"""Every way in which torch.distributed calls the library, with exact results."""

import ctypes
import subprocess
from pathlib import Path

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


def registered() -> None:
    """A pool's tensors are registered. PyTorch offers ncclMemAlloc only on GPUs with multicast."""
    rank, size = place()
    dist.barrier()
    device = torch.device("cuda", torch.cuda.current_device())
    backend = dist.group.WORLD._get_backend(device)
    allocator = backend.mem_allocator if backend.supports_tensor_alloc(device) else None
    pool = torch.cuda.MemPool(allocator)
    with torch.cuda.use_mem_pool(pool):
        tensor = torch.empty(COUNTS[-1], device="cuda")
    backend.register_mem_pool(pool)
    dist.all_reduce(tensor.copy_(data(rank, len(tensor))))
    same(tensor, total(range(size), len(tensor)))
    backend.deregister_mem_pool(pool)


def expandable() -> None:
    """The other cases' tensors did lie in expandable segments."""
    tensor = data(0, 10_000_000)
    dist.all_reduce(tensor)
    assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    same(tensor, data(0, len(tensor)) * dist.get_world_size())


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
    expandable,
]
