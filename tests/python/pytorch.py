"""PyTorch on rcx, in what its own suite leaves out. Every rank of a job of 2 or more runs this.

usage: pytorch.py rcx|gloo cpu|cuda [UNITTEST-ARGUMENT...]

"gloo" is for a job under `--runtime rcx`.
"""

import copy
import os
import sys
import unittest
from datetime import timedelta
from unittest import mock

import rcx
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp, checkpoint
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

BACKEND, DEVICE = sys.argv.pop(1), sys.argv.pop(1)
if DEVICE == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group(BACKEND)
rank, size = dist.get_rank(), dist.get_world_size()
right, left = (rank + 1) % size, (rank - 1) % size


def block(rank, dtype=torch.float32):
    return (torch.arange(12).view(3, 4) % 5 + rank).to(DEVICE, dtype)


def stacked(dtype=torch.float32):
    return torch.stack([block(it, dtype) for it in range(size)])


def model():
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 7), torch.nn.Tanh(), torch.nn.Linear(7, 5)
    return torch.nn.Sequential(*layers).to(DEVICE)


def train(network, batch, steps=3):
    optimizer = torch.optim.SGD(network.parameters(), lr=0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        network(batch).square().mean().backward()
        optimizer.step()
    return network


def trained_alone():
    return list(train(model(), stacked()).parameters())


class Calls(unittest.TestCase):
    def test_results_are_written_in_the_order_of_the_calls(self):
        parts = [torch.zeros_like(block(0)) for _ in range(size)]
        dist.all_gather(parts, block(rank), async_op=True)
        dist.all_gather(parts, -block(rank), async_op=True).wait()
        dist.barrier()
        assert_close(torch.stack(parts), -stacked())
        if DEVICE == "cpu":
            dist.all_gather(parts, block(rank), async_op=True)
            dist.all_reduce(block(0))
            assert_close(torch.stack(parts), stacked())

    def test_bools_bits_and_short_integers(self):
        for op, reference in (ReduceOp.SUM, torch.any), (ReduceOp.PRODUCT, torch.all):
            flags = block(rank) > 3
            dist.all_reduce(flags, op)
            assert_close(flags, reference(stacked() > 3, 0))
        bits = torch.full((size,), 1 << rank | 256, dtype=torch.int16, device=DEVICE)
        own = bits[:1].clone()
        dist.reduce_scatter_tensor(own, bits, ReduceOp.BOR)
        self.assertEqual(own.item(), 256 + 2**size - 1)
        dist.all_reduce(bits, ReduceOp.BXOR, async_op=True).wait()
        self.assertEqual(bits[0].item(), 256 * (size % 2) + 2**size - 1)
        dist.all_reduce(own)
        self.assertEqual(own.item(), size * (256 + 2**size - 1))

    def test_strided_inference_and_leaf_tensors(self):
        with torch.inference_mode():
            frozen = block(rank).t()
        for tensor in block(rank).t(), frozen, block(rank).t().requires_grad_():
            dist.all_reduce(tensor, async_op=True).get_future().wait()
            assert_close(tensor, stacked().sum(0).t())
        narrow = block(rank, torch.bfloat16)
        dist.all_reduce(narrow[:, 1], ReduceOp.MAX)
        assert_close(
            narrow[:, :2], torch.stack([block(rank)[:, 0], block(size - 1)[:, 1]], 1).bfloat16()
        )

    def test_an_output_may_overlap_its_input(self):
        blocks = stacked().flatten()
        dist.reduce_scatter_tensor(blocks[:12], blocks)
        assert_close(blocks[:12], block(rank).flatten() * size)

    def test_lists_of_unequal_tensors(self):
        parts = [torch.zeros(it, device=DEVICE) for it in range(size)]
        dist.all_gather(parts, torch.full((rank,), 1.0 * rank, device=DEVICE))
        self.assertEqual([it.tolist() for it in parts], [[it] * it for it in range(size)])
        outputs = [torch.zeros(rank, device=DEVICE) for _ in range(size)]
        dist.all_to_all(outputs, [it + rank for it in parts])
        self.assertEqual(
            [it.tolist() for it in outputs], [[rank + it] * rank for it in range(size)]
        )
        dist.reduce_scatter(outputs[0], parts)
        self.assertEqual(outputs[0].tolist(), [rank * size] * rank)

    def test_a_barrier_completes_earlier_calls(self):
        parts = list(torch.zeros_like(stacked()))
        dist.all_gather(parts, block(rank), async_op=True)
        dist.barrier()
        assert_close(torch.stack(parts), stacked())

    def test_messages_by_tag_and_from_any_rank(self):
        first, second = block(0), block(0).t()
        sends = [dist.isend(block(rank + tag), right, tag=tag) for tag in (1, 2)]
        self.assertEqual(dist.recv(second, tag=2), left)
        dist.recv(first, left, tag=1)
        assert_close([first, second], [block(left + 1), block(left + 2).view(4, 3)])
        self.assertTrue(all(send.wait() for send in sends))

    def test_objects_subgroups_and_the_groups_own_methods(self):
        names = [None] * size
        dist.all_gather_object(names, f"rank {rank}")
        self.assertEqual(names, [f"rank {it}" for it in range(size)])
        group = dist.new_group([0, size - 1])
        if rank in (0, size - 1):
            tensor = block(rank)
            group.allreduce(tensor, ReduceOp.MAX).wait()
            assert_close(tensor, block(size - 1))
            group.broadcast(tensor, root=1).wait()
            dist.destroy_process_group(group)

    def test_a_mismatch_names_both_calls(self):
        group = dist.new_group()
        work = dist.all_reduce(torch.zeros(1 + rank), group=group, async_op=True)
        self.assertRaisesRegex(RuntimeError, "its count is", work.get_future().wait)
        dist.destroy_process_group(group)
        dist.barrier()

    def test_a_timeout_names_the_absent_rank(self):
        group = dist.new_group()
        if rank == 0:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2), group)
            with self.assertRaisesRegex(RuntimeError, "timeout .* for rank 1"):
                dist.broadcast(torch.zeros(1), 1, group)
        dist.barrier()
        dist.destroy_process_group(group)

    @unittest.skipUnless(BACKEND == "gloo", "only Gloo has them")
    def test_what_only_gloo_has(self):
        self.assertEqual(dist.get_backend(), "gloo")
        dist.monitored_barrier()
        tensor, group = block(rank).cpu(), dist.group.WORLD.boxed()
        torch.ops.c10d.broadcast_([tensor], group, 1, 0, False, -1)[1].wait()
        assert_close(tensor, block(1).cpu())
        if torch.__version__ >= "2.16":
            dist.all_reduce(tensor, group=dist.split_group(split_ranks=[list(range(size))]))
            assert_close(tensor, block(1).cpu() * size)

    @unittest.skipUnless(BACKEND == "gloo", "only Gloo can be kept")
    def test_a_group_stays_on_gloo_if_one_rank_does(self):
        with mock.patch.dict(os.environ, TORCH_DIST_NAN_CHECK=str(int(rank == 1))):
            group = dist.new_group()
        self.assertIs(type(group), dist.ProcessGroup)
        tensor = block(rank)
        dist.all_reduce(tensor, group=group)
        assert_close(tensor, stacked().sum(0))

    def test_the_result_of_a_functional_collective_is_an_input(self):
        pending = functional.all_reduce(block(rank), "max", dist.group.WORLD)
        dist.all_reduce(pending)
        assert_close(pending + 0, block(size - 1) * size)

    def test_the_package_takes_tensors(self):
        import rcx

        tensor = block(rank, torch.bfloat16)
        rcx.world().all_reduce(tensor)
        assert_close(tensor, stacked(torch.bfloat16).sum(0))
        for wrong in (
            tensor.t(),
            tensor.to("meta"),
            tensor.to_sparse(),
            (tensor.float() * 1j).conj(),
        ):
            self.assertRaisesRegex((TypeError, ValueError), "pass", rcx.world().all_reduce, wrong)


class Training(unittest.TestCase):
    def test_ddp(self):
        network = DistributedDataParallel(model(), bucket_cap_mb=1e-4)
        assert_close(list(train(network, block(rank)).parameters()), trained_alone())

    def test_ddp_with_a_built_in_hook(self):
        network = DistributedDataParallel(model())
        network._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        trained = list(train(network, block(rank)).parameters())
        assert_close(trained, trained_alone(), rtol=1e-2, atol=1e-3)

    def test_ddp_on_another_back_end_keeps_the_hook_in_cpp(self):
        # With this check on, rcx does not take Gloo's place.
        with mock.patch.dict(os.environ, TORCH_DIST_NAN_CHECK=str(int(rank == 1))):
            group = dist.new_group(backend="gloo")
        network = DistributedDataParallel(model(), process_group=group)
        network._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
        self.assertIn("ALLREDUCE", network._get_ddp_logging_data()["comm_hook"])
        assert_close(list(train(network, block(rank)).parameters()), trained_alone())

    def test_ddp_divides_by_the_ranks_that_have_not_joined(self):
        network = DistributedDataParallel(torch.nn.Linear(1, 1).to(DEVICE))
        with network.join(divide_by_initial_world_size=False):
            for _ in range(1 + rank):
                network.zero_grad()
                network(torch.ones(1, device=DEVICE)).sum().backward()
                assert_close(network.module.bias.grad.item(), 1.0)

    def test_a_hook_may_wait_inside_a_callback(self):
        network = DistributedDataParallel(model())
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0)
        network.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        weights = train(network, block(rank), 4).module[0].weight.detach()
        largest = weights.clone()
        dist.all_reduce(largest, ReduceOp.MAX)
        assert_close(weights, largest)

    def test_fsdp2_and_its_checkpoint(self):
        mesh = init_device_mesh(DEVICE, (size,))
        network = train(fully_shard(model(), mesh=mesh), block(rank))
        assert_close([it.full_tensor() for it in network.parameters()], trained_alone())
        checkpoint.save(network.state_dict(), checkpoint_id="checkpoint")
        restored = copy.deepcopy(model().state_dict())
        checkpoint.load(restored, checkpoint_id="checkpoint")
        assert_close(list(restored.values()), trained_alone())

    def test_the_package_holds_the_memory_of_a_tensor_that_is_given_another(self):
        world, tensor = rcx.world(), torch.ones(1000)
        storage = StorageWeakRef(tensor.untyped_storage())
        request = world.all_reduce(tensor, async_op=True)
        tensor.data = torch.zeros(1)
        self.assertFalse(storage.expired())
        request.wait()
        self.assertTrue(storage.expired())

    def test_dtensor(self):
        mesh, whole = init_device_mesh(DEVICE, (size,)), stacked().view(-1, 4)
        rows = distribute_tensor(whole, mesh, [Shard(0)])
        assert_close((rows.t() @ rows).full_tensor(), whole.t() @ whole)
        columns = rows.redistribute(mesh, [Shard(1)])
        assert_close(columns.redistribute(mesh, [Replicate()]).to_local(), whole)

    def test_compiled_collectives(self):
        @torch.compile(backend="aot_eager", fullgraph=True)
        def step(tensor):
            doubled = tensor * 2
            dist.all_reduce(doubled)
            return functional.all_gather_tensor(doubled + tensor, 0, dist.group.WORLD) + 0

        assert_close(step(block(rank)), (2 * stacked().sum(0) + stacked()).view(-1, 4))


has_passed = unittest.main(exit=False).result.wasSuccessful()
dist.destroy_process_group()
sys.exit(not has_passed)
