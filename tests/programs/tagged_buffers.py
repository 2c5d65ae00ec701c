"""Large tagged messages between two ranks' buffers from ncclMemAlloc, through the tests' plug-in."""

import ctypes
import os

import rcx

BYTES = 300_001

comm = rcx.world()
with open("/proc/self/maps") as maps:
    library = ctypes.CDLL(next(line.split()[-1] for line in maps if "librcx.so" in line))
moved = ctypes.CDLL(os.environ["NCCL_NET_PLUGIN"]).stand_in_bytes_moved
moved.restype = ctypes.c_long


def allocate(value: int) -> tuple[ctypes.c_void_p, memoryview]:
    start = ctypes.c_void_p()
    assert library.ncclMemAlloc(ctypes.byref(start), ctypes.c_size_t(BYTES)) == 0 and start.value
    ctypes.memset(start, value, BYTES)
    return start, memoryview((ctypes.c_ubyte * BYTES).from_address(start.value)).cast("B")


buffers = [allocate(0 if comm.rank else tag + 1) for tag in range(2)]
if comm.rank == 0:
    for tag, (_, array) in enumerate(buffers):
        comm.send(array, 1, tag)
else:
    # No receive wants the first message when it comes, so only that one is copied.
    for tag in (1, 0):
        comm.recv(buffers[tag][1], 0, tag)
for tag, (start, array) in enumerate(buffers):
    assert array == bytes([tag + 1]) * BYTES
    assert moved(start) == (-1 if (comm.rank, tag) == (1, 0) else BYTES), (tag, moved(start))
comm.close()
