"""The Python package on GPU memory. Every rank of a job of 2 or more runs this.

Its arrays come from the driver alone and speak DLPack, so it runs on the stand-in too. CuPy's are
checked as well where CuPy is installed.
"""

import ctypes
import importlib.util
import os
import struct
import types
import unittest
import weakref
from ctypes import byref, c_int, c_size_t, c_void_p
from unittest import mock

import rcx

driver = ctypes.CDLL("libcuda.so.1")
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
CAPSULE_NAME = b"dltensor_versioned"
CUDA, FLOAT = 2, 2


def cu(name, *arguments):
    assert getattr(driver, name)(*arguments) == 0, name


# The communicator is older than the choice of a GPU, as in many programs.
world = rcx.world()
rank, size = world.rank, world.size
gpus, context, stream = c_int(), c_void_p(), c_void_p()
cu("cuInit", 0)
cu("cuDeviceGetCount", byref(gpus))
gpu = int(os.environ["RCX_LOCAL_RANK"]) % gpus.value
cu("cuDevicePrimaryCtxRetain", byref(context), gpu)
cu("cuCtxSetCurrent", context)
cu("cuStreamCreate", byref(stream), 1)


class Floats:
    def __init__(self, values, device=gpu):
        self.count, self.device = ctypes.c_int64(len(values)), device
        self.host, self.address = (ctypes.c_float * len(values))(*values), c_void_p()
        cu("cuMemAlloc_v2", byref(self.address), c_size_t(4 * len(values)))
        self.copy(self.address, self.host, stream)

    def copy(self, target, source, on):
        cu("cuMemcpyAsync", target, source, c_size_t(4 * self.count.value), on)
        cu("cuStreamSynchronize", on)

    def read(self, on=None):
        self.copy(self.host, self.address, on)
        return list(self.host)

    def __dlpack_device__(self):
        return CUDA, self.device

    def __dlpack__(self, stream, **_):
        self.ready_on = stream
        tensor = (
            self.address.value,
            CUDA,
            self.device,
            1,
            FLOAT,
            32,
            1,
            ctypes.addressof(self.count),
        )
        packed = struct.pack("IIPPQ PiiiBBHPPQ", 1, 0, 0, 0, 0, *tensor, 0, 0)
        self.managed = ctypes.create_string_buffer(packed)
        return new_capsule(self.managed, CAPSULE_NAME, None)


class OnGpu(unittest.TestCase):
    def test_collectives_on_the_default_stream_and_on_another(self):
        values, everything = Floats([rank, 1]), Floats([0] * 2 * size)
        world.all_gather(values, out=everything)
        self.assertEqual(everything.read(), [it for peer in range(size) for it in (peer, 1)])
        world.all_reduce(values, async_op=True, stream=stream.value).wait()
        world.all_reduce(values, "avg", stream=stream.value)
        self.assertEqual(values.read(stream), [size * (size - 1) / 2, size])
        world.check()

    def test_a_dropped_array_lives_until_its_call_has_run(self):
        own, values, out = world.split(0), Floats([1]), Floats([0])
        own.all_reduce(out)
        self.assertEqual((out.ready_on, out.read()), (1, [0]))
        # No call can run before rank 0 has made its own.
        if rank == 0:
            world.barrier()
        own.all_reduce(values, out=out, stream=stream.value)
        self.assertEqual((values.ready_on, out.ready_on), (stream.value, stream.value))
        dropped = weakref.ref(values)
        del values
        if rank != 0:
            self.assertIsNotNone(dropped())
            world.barrier()
        self.assertEqual(out.read(stream), [size])
        own.close()
        self.assertIsNone(dropped())

    def test_another_stream_waits_for_the_current_one(self):
        class Current(Floats):
            """Looks like a CuPy array whose current stream is `stream`."""

            flags = types.SimpleNamespace(c_contiguous=True)
            dtype, itemsize, size = types.SimpleNamespace(name="float32"), 4, 1

        own, values, side = world.split(0), Current([1]), c_void_p()
        cu("cuStreamCreate", byref(side), 1)
        values.data = types.SimpleNamespace(ptr=values.address.value)
        values.device = types.SimpleNamespace(id=gpu)
        cuda = types.SimpleNamespace(get_current_stream=lambda _: mock.Mock(ptr=stream.value))
        with mock.patch.dict("sys.modules", cupy=mock.Mock(ndarray=Current, cuda=cuda)):
            own.all_reduce(values, "max")
            values.read(stream)
            # The current stream is held until this flag is set, and then writes the array.
            flag, seven = c_void_p(), Floats([7])
            cu("cuMemHostAlloc", byref(flag), c_size_t(8), 2)
            ctypes.memset(flag, 0, 8)
            cu("cuStreamWaitValue64_v2", stream, flag, c_size_t(1), 0)
            cu("cuMemcpyAsync", values.address, seven.address, c_size_t(4), stream)
            own.all_reduce(values, stream=side.value)
            world.barrier()
            c_size_t.from_address(flag.value).value = 1
        self.assertEqual(values.read(side), [7 * size])
        own.close()

    def test_messages_and_unequal_blocks(self):
        own = world.split(0)
        values = Floats([rank])
        self.assertRaisesRegex(ValueError, "pass gpu=", own.send, values, 0)
        counts = [[int(peer == (rank + step) % size) for peer in range(size)] for step in (1, -1)]
        out = Floats([-1])
        own.all_to_all(values, out, send_counts=counts[0], recv_counts=counts[1])
        self.assertEqual(out.read(), [(rank - 1) % size])
        if rank < 2:
            (own.recv if rank else own.send)(values, 1 - rank)
            self.assertEqual(values.read(), [0])
        own.close()

    def test_wrong_devices_are_refused(self):
        values = Floats([0])
        world.all_reduce(values)
        on_host = (ctypes.c_float * 1)()
        self.assertRaisesRegex(
            ValueError, "different devices", world.all_reduce, values, out=on_host
        )
        self.assertRaisesRegex(ValueError, "move the array", world.all_reduce, Floats([0], gpu + 1))
        self.assertRaisesRegex(ValueError, "no tag", world.send, values, 0, tag=1)
        values.read()

    @unittest.skipIf("ON_STAND_IN" in os.environ or not importlib.util.find_spec("cupy"), "no CuPy")
    def test_cupy_on_its_current_stream(self):
        import cupy

        with cupy.cuda.Device(gpu), cupy.cuda.Stream(non_blocking=True):
            values = cupy.ones(1 << 24, "float32").cumsum() * 0 + rank
            world.all_reduce(values, "max")
            self.assertTrue((values == size - 1).all())


unittest.main()
