"""Finds the memory of an array without copying it, and refuses what a call could get wrong."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Optional

from .library import native
from .raw import AVG, BYTE, MAX, MIN, PROD, SUM, TYPE_CODES

OPS = {"sum": SUM, "prod": PROD, "max": MAX, "min": MIN, "avg": AVG}


class ElementType(NamedTuple):
    name: str
    # An element is `width` of the runtime's type `code`.
    code: int
    width: int
    ops: dict[str, int]


# A GPU's ordinal, and the stream that is current for the array's library.
Place = tuple[int, int]
# The address, the count, the type, the GPU if any, and an object that keeps the memory alive.
View = tuple[int, int, ElementType, Optional[Place], object]

_LINEAR = {"sum": SUM, "avg": AVG}
# The library averages integers as NCCL does, by a sum that may overflow.
_ON_INTEGERS = {name: op for name, op in OPS.items() if op != AVG}
_TYPES = {
    name: ElementType(name, code, 1, _ON_INTEGERS if "int" in name else OPS)
    for name, code in TYPE_CODES.items()
} | {
    "bool": ElementType("bool", BYTE, 1, {"max": MAX, "min": MIN}),
    "complex64": ElementType("complex64", TYPE_CODES["float32"], 2, _LINEAR),
    "complex128": ElementType("complex128", TYPE_CODES["float64"], 2, _LINEAR),
}
_FORMAT_KINDS = (
    dict.fromkeys("bhilqn", "int")
    | dict.fromkeys("BHILQN", "uint")
    | dict.fromkeys("efd", "float")
    | {"Zf": "complex", "Zd": "complex"}
)
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_NAMES = {
    6: "bool",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
}
# The CPU, and memory that CUDA or ROCm has pinned.
_DLPACK_HOSTS = (1, 3, 11)
_DLPACK_ROCM = 10
_DLPACK_GPUS = (2, _DLPACK_ROCM, 13)
_CUDA_DEFAULT_STREAM = 1

_by_dtype: dict[object, ElementType] = {}
_readers: dict[type, Callable[[Any, bool, Any], View]] = {}


class Exported(NamedTuple):
    """The owner of a DLPack array. Its library may reuse the memory as soon as this is dropped."""

    capsule: object
    array: object


def view(array: Any, is_written: bool, stream: Any = None) -> View:
    """`stream` is the one that the caller has chosen, if any."""
    reader = _readers.get(type(array)) or _choose_reader(array)
    return reader(array, is_written, stream)


def memory_of(*views: View) -> list[object]:
    """Returns what keeps the memory alive. A tensor can be given other memory, but its alias not."""
    owners: list[Any] = [it[4] for it in views]
    return [it.detach() if _readers.get(type(it)) is _read_tensor else it for it in owners]


def stream_handle(stream: Any) -> int:
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int):
        raise TypeError(f"{stream!r} is no stream; pass PyTorch's or CuPy's, or a handle")
    return handle


def element_type(name: str, size: int) -> ElementType:
    """A type that the runtime cannot reduce travels as bytes."""
    return _TYPES.get(name) or ElementType(name, BYTE, size, {})


def tensor_type(tensor: Any) -> ElementType:
    found = _by_dtype.get(tensor.dtype)
    if found is None:
        name = str(tensor.dtype).removeprefix("torch.")
        found = _by_dtype[tensor.dtype] = element_type(name, tensor.element_size())
    return found


def _choose_reader(array: Any) -> Callable[[Any, bool, Any], View]:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    reader: Callable[[Any, bool, Any], View]
    if torch is not None and isinstance(array, torch.Tensor):
        reader = _read_tensor
    elif cupy is not None and isinstance(array, cupy.ndarray):
        reader = _read_cupy
    else:
        reader = _read_buffer
    _readers[type(array)] = reader
    return reader


def _not_contiguous() -> ValueError:
    return ValueError(
        "the array is not contiguous in row-major order; pass a copy that is, from "
        "numpy.ascontiguousarray(array) or tensor.contiguous()"
    )


def _read_only() -> ValueError:
    return ValueError("the call writes to this array, but it is read-only; pass a writable copy")


def _read_tensor(tensor: Any, is_written: bool, stream: Any) -> View:
    place = None
    if not tensor.is_cpu:
        if not tensor.is_cuda:
            raise ValueError(f"the tensor is on {tensor.device}; pass one on the CPU or a GPU")
        gpu = tensor.get_device()
        place = gpu, sys.modules["torch"].cuda.current_stream(gpu).cuda_stream
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        address = 0
    count = tensor.numel()
    if count and not address:
        raise TypeError("the tensor has no memory of its own; pass a dense, local tensor")
    if not tensor.is_contiguous():
        raise _not_contiguous()
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("the tensor is a lazy view; pass tensor.resolve_conj().resolve_neg()")
    return address, count, _by_dtype.get(tensor.dtype) or tensor_type(tensor), place, tensor


def _read_cupy(array: Any, is_written: bool, stream: Any) -> View:
    if not array.flags.c_contiguous:
        raise _not_contiguous()
    gpu = array.device.id
    place = gpu, sys.modules["cupy"].cuda.get_current_stream(gpu).ptr
    return array.data.ptr, array.size, element_type(array.dtype.name, array.itemsize), place, array


def _read_buffer(array: Any, is_written: bool, stream: Any) -> View:
    try:
        memory = memoryview(array)
    except (TypeError, ValueError, BufferError):
        return _read_other(array, is_written, stream)
    if not memory.c_contiguous:
        raise _not_contiguous()
    if is_written and memory.readonly:
        raise _read_only()
    size = memory.itemsize
    kind = _by_dtype.get((memory.format, size)) or _format_type(memory.format, size)
    return native.address(memory), memory.nbytes // size, kind, None, memory


def _format_type(format: str, size: int) -> ElementType:
    # The names of a structure's fields stand between colons.
    if "O" in "".join(format.split(":")[::2]):
        raise TypeError("the array holds Python objects; pass an array of numbers")
    letters = format.lstrip("@=<")
    if letters in _FORMAT_KINDS:
        name = f"{_FORMAT_KINDS[letters]}{8 * size}"
    else:
        name = "bool" if letters == "?" else f"the format {format!r}"
    found = _by_dtype[format, size] = element_type(name, size)
    return found


def _read_other(array: Any, is_written: bool, stream: Any) -> View:
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(array, numpy.ndarray) and not array.dtype.hasobject:
        # The buffer protocol has no format for this type, which may be ml_dtypes' bfloat16.
        untyped = array.view(f"V{array.itemsize}")
        address, count, _, _, memory = _read_buffer(untyped, is_written, stream)
        return address, count, element_type(array.dtype.name, array.itemsize), None, memory
    if hasattr(array, "__dlpack__"):
        return _read_dlpack(array, is_written, stream)
    raise TypeError(
        f"rcx cannot use a {type(array).__name__}; pass a NumPy, PyTorch or CuPy array of numbers, "
        "or any object with the buffer protocol or DLPack"
    )


def _read_dlpack(array: Any, is_written: bool, stream: Any) -> View:
    device, gpu = array.__dlpack_device__()
    if device in _DLPACK_HOSTS:
        place, stream = None, None
    elif device in _DLPACK_GPUS:
        # The producer makes this stream wait for the array.
        place = gpu, 0 if stream is None else stream_handle(stream)
        stream = place[1] or (0 if device == _DLPACK_ROCM else _CUDA_DEFAULT_STREAM)
    else:
        raise ValueError(f"the array is on DLPack's device {device}; pass one on the CPU or a GPU")
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:
        capsule = array.__dlpack__(stream=stream)
    address, count, code, bits, is_contiguous, is_writable = native.dlpack(capsule)
    if bits % 8:
        raise TypeError(f"the array's elements have {bits} bits; pass a view of it as bytes")
    if not is_contiguous:
        raise _not_contiguous()
    if is_written and not is_writable:
        raise _read_only()
    name = _DLPACK_NAMES.get(code) or f"{_DLPACK_KINDS.get(code, 'opaque')}{bits}"
    return address, count, element_type(name, bits // 8), place, Exported(capsule, array)
