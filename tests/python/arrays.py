"""The package on arrays in host memory. Every rank of a job of 2 or more runs this."""

import array
import ctypes
import os
import signal
import threading
import unittest

import numpy as np
import rcx

world = rcx.world()
rank, size = world.rank, world.size
equal = np.testing.assert_array_equal


def block(rank, count=5, dtype="float32"):
    return (np.arange(count) % 7 + rank + 1).astype(dtype)


def stacked(count=5, dtype="float32"):
    return np.stack([block(it, count, dtype) for it in range(size)])


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


class Results(unittest.TestCase):
    def test_every_type_and_op(self):
        ops = {"sum": np.sum, "prod": np.prod, "max": np.max, "min": np.min}
        for dtype in [
            "int8",
            "uint8",
            "int32",
            "uint32",
            "int64",
            "uint64",
            "float16",
            "float32",
            "float64",
        ]:
            for op, reference in ops.items():
                values = block(rank, 3, dtype)
                world.all_reduce(values, op)
                equal(values, reference(stacked(3, dtype), 0).astype(dtype))
        values = block(rank) * (1 + 2j)
        world.all_reduce(values, "avg")
        np.testing.assert_allclose(values, stacked().mean(0) * (1 + 2j), rtol=1e-6)
        for op in "avg", None, values:
            self.assertRaises((TypeError, ValueError), world.all_reduce, block(0, 3, "uint8"), op)
        flags = np.array([rank == 0, False, True])
        world.all_reduce(flags, "max")
        equal(flags, [True, False, True])

    def test_every_collective(self):
        for count in 0, 5, 100_003:
            own, everything = block(rank, count), stacked(count)
            out, many = np.zeros_like(own), np.zeros_like(everything)
            world.all_reduce(own, out=out)
            equal(out, everything.sum(0))
            world.all_gather(own, out=many)
            equal(many, everything)
            world.reduce_scatter(everything, out=out)
            equal(out, own * size)
            world.all_to_all(many)
            equal(many, [own] * size)
            world.scatter(everything if rank == 1 else None, out=out, root=1)
            equal(out, own)
            world.gather(own, out=many if rank == 1 else None, root=1)
            world.reduce(own, "max", root=1, out=out)
            if rank == 1:
                equal(many, everything)
                equal(out, everything[-1])
            world.broadcast(own, root=1)
            equal(own, everything[1])

    def test_unequal_blocks(self):
        counts = list(range(size))
        out = np.zeros(rank * size, "int16")
        own = np.repeat(np.arange(size) + 10 * rank, counts).astype("int16")
        world.all_to_all(own, out, send_counts=counts, recv_counts=[rank] * size)
        equal(out, np.repeat(np.arange(size) * 10 + rank, rank))

    def test_other_kinds_of_array(self):
        total = size * (size - 1) // 2
        for values in array.array("d", [rank]), (ctypes.c_long * 1)(rank), bytearray([rank]):
            world.all_reduce(values)
            self.assertEqual(values[0], total)
        values = np.full((2, 3), rank)
        world.all_reduce(OnlyDLPack(values))
        equal(values, np.full((2, 3), total))
        for dtype in "datetime64[s]", ">i4", "i2,f8", "U3":
            values = np.full(2, rank).astype(dtype)
            world.broadcast(values, root=1)
            equal(values, np.full(2, 1).astype(dtype))

    def test_requests_run_in_order_and_outlive_their_handles(self):
        values = np.ones(1000)
        world.all_reduce(np.ones(100_000), async_op=True)
        requests = [world.all_reduce(values, async_op=True) for _ in range(20)]
        requests[-1].wait()
        self.assertTrue(all(request.test() for request in requests))
        equal(values, float(size) ** 20)

    def test_messages(self):
        right, left = (rank + 1) % size, (rank - 1) % size
        long, short = np.zeros(1 << 20, "float32"), np.zeros(1, "int64")
        sends = [
            world.send(block(rank, len(long)), right, tag=1, async_op=True),
            world.send(np.array([rank]), right, tag=2, async_op=True),
        ]
        world.barrier()
        self.assertEqual((world.recv(short, tag=2).source, short[0]), (left, left))
        world.recv(long, left, tag=1)
        equal(long, block(left, len(long)))
        for send in sends:
            send.wait()

    def test_a_request_keeps_its_communicator_open(self):
        value, own = np.array([rank]), world.split(0)
        if rank == 0:
            request = own.recv(value, 1, async_op=True)
            del own
        world.barrier()
        if rank == 0:
            request.wait()
            equal(value, [1])
        elif rank == 1:
            own.send(value, 0)
        world.barrier()

    def test_split(self):
        self.assertIs(rcx.world(), world)
        part = world.split(None if rank == 0 else 5, key=-rank)
        if rank == 0:
            self.assertIsNone(part)
            return
        with part:
            self.assertEqual((part.rank, part.size), (size - 1 - rank, size - 1))
        self.assertRaises(rcx.Error, part.barrier)


class Refusals(unittest.TestCase):
    def test_wrong_arguments_say_what_to_pass_and_do_no_harm(self):
        good, matrix = np.zeros(4), np.zeros((4, 4))
        fixed = np.zeros(4)
        fixed.flags.writeable = False
        for kind, text, call in [
            (TypeError, "pass a NumPy", lambda: world.all_reduce([1.0])),
            (TypeError, "Python objects", lambda: world.broadcast(np.array([None]))),
            (TypeError, "convert", lambda: world.all_reduce(good.astype("int16"))),
            (TypeError, "convert", lambda: world.all_reduce(good.astype(">f8"))),
            (TypeError, "use 'max' or 'min'", lambda: world.all_reduce(good > 0)),
            (TypeError, "pass one of float64", lambda: world.all_reduce(good, out=good > 0)),
            (ValueError, "use one of", lambda: world.all_reduce(good, "mean")),
            (ValueError, "ascontiguousarray", lambda: world.all_reduce(matrix[:, 0])),
            (ValueError, "ascontiguousarray", lambda: world.all_reduce(matrix.T)),
            (ValueError, "ascontiguousarray", lambda: world.all_reduce(OnlyDLPack(matrix.T))),
            (ValueError, "writable", lambda: world.all_reduce(fixed)),
            (ValueError, "writable", lambda: world.all_reduce(OnlyDLPack(fixed))),
            (ValueError, "writable", lambda: world.recv(b"abc", 0)),
            (ValueError, f"pass {4 * size}", lambda: world.all_gather(good, out=good.copy())),
            (ValueError, "overlap", lambda: world.all_reduce(good[1:], out=good[:-1])),
            (ValueError, "no rank", lambda: world.broadcast(good, root=size)),
            (ValueError, "no rank", lambda: world.broadcast(good, root=2**32)),
            (ValueError, "no rank", lambda: world.recv(good, -1)),
            (ValueError, "no stream", lambda: world.all_reduce(good, stream=1)),
            (ValueError, "add up", lambda: world.all_to_all(good, send_counts=[9] * size)),
        ]:
            with self.subTest(text):
                self.assertRaisesRegex(kind, text, call)
        world.all_reduce(fixed, out=good)

    def test_a_mismatch_names_both_calls(self):
        text = r"count is \d on rank \d but \d on rank"
        with self.assertRaisesRegex(rcx.MismatchError, text), world.split(0) as own:
            own.all_reduce(np.zeros(1 + rank))
        # An error that the program has handled is not the job's end.
        world.barrier()


class Waits(unittest.TestCase):
    def test_a_time_limit_or_an_interrupt_ends_only_the_wait(self):
        value = np.array([rank])
        if rank == 0:
            request = world.broadcast(value, root=1, async_op=True)
            self.assertRaises(TimeoutError, request.wait, 0.01)
            with self.assertRaises(KeyboardInterrupt):
                # The timer's thread runs only if the wait has released the GIL.
                threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
                request.wait()
            for peer in range(1, size):
                world.send(b"", peer)
            request.wait()
        else:
            world.recv(bytearray(), 0)
            world.broadcast(value, root=1)
        equal(value, [1])

    def test_a_handler_may_close_the_communicator_whose_call_it_interrupts(self):
        own = world.split(0)

        def handler(*_):
            self.assertRaisesRegex(rcx.Error, "signal handler", own.barrier)
            own.close()
            raise InterruptedError

        if rank == 0:
            signal.signal(signal.SIGALRM, handler)
            with self.assertRaises(InterruptedError):
                signal.setitimer(signal.ITIMER_REAL, 0.3)
                own.barrier()
        world.barrier()
        own.abort()

    def test_ctrl_c_interrupts_a_close_that_waits_for_a_request(self):
        own = world.split(0)
        if rank == 0:
            request = own.all_reduce(block(0), async_op=True)
            with self.assertRaises(KeyboardInterrupt):
                threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
                own.close()
            self.assertRaises(rcx.Error, request.wait)
        world.barrier()
        own.abort()

    def test_a_receive_from_any_rank_fails_once_all_have_left(self):
        own = world.split(0)
        if rank == 0:
            self.assertRaisesRegex(rcx.LostPeerError, "every other rank", own.recv, block(0))
        own.abort()
        world.barrier()

    def test_a_forked_child_is_refused(self):
        if os.fork() == 0:
            try:
                world.barrier()
            except rcx.Error as error:
                os._exit(7 if "forked child" in str(error) else 1)
            os._exit(1)
        self.assertEqual(os.waitstatus_to_exitcode(os.wait()[1]), 7)


unittest.main()
