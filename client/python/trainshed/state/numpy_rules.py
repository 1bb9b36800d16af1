"""NumPy's arrays, as views of memory that travels out of band, and pandas's frames over them."""

import array
import math
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any, Literal

from trainshed.state.errors import Refusal
from trainshed.state.memory import SMALL_BYTES
from trainshed.state.reduction import (
    Call,
    Reduction,
    Rule,
    Sender,
    never_changes,
    set_attributes,
    with_state,
)


def _array(sender: Sender, value: Any) -> Reduction | None:
    import numpy as np

    cls = type(value)
    if cls is not np.ndarray:
        pickles_itself = any(
            getattr(cls, name) is not getattr(np.ndarray, name)
            for name in ("__reduce__", "__reduce_ex__")
        )
        if pickles_itself and not cls.__module__.startswith("numpy"):
            return None
        attributes = dict(getattr(value, "__dict__", {}))
        if isinstance(value, np.memmap):
            attributes["_mmap"] = None
        plain: Any = np.ndarray.view(value, np.ndarray)
        return with_state(_as_subclass, (plain, cls), attributes or None, set_attributes)
    if value.size == 0 or value.itemsize == 0:
        return np.empty, (value.shape, value.dtype)
    base = next(base for base in reversed(_bases(value)) if isinstance(base, np.ndarray))
    if base.dtype.hasobject or value.dtype.hasobject:
        return _object_view(value, base)

    first = _address(value)
    steps = [(length - 1) * step for length, step in zip(value.shape, value.strides, strict=True)]
    low = first + sum(step for step in steps if step < 0)
    high = first + sum(step for step in steps if step > 0) + value.itemsize
    memory, start = _foreign_memory(value) or (None, low)
    if memory is None:
        alignment = value.dtype.alignment if value.flags.aligned else 1
        memory = sender.span(low, high - low, alignment, value)
    layout = (value.shape, value.dtype, first - start, value.strides)
    return _make_array, (memory, *layout, value.flags.writeable)


def _address(value: Any) -> int:
    return int(value.__array_interface__["data"][0])


def _bases(value: Any) -> list[Any]:
    """The array, what it is a view of, and so on to the owner of the memory."""
    chain = []
    while value is not None:
        chain.append(value)
        value = value.obj if isinstance(value, memoryview) else getattr(value, "base", None)
    return chain


def _foreign_memory(value: Any) -> tuple[object, int] | None:
    """What arrives as the memory under an array, and its address, if it is not ours to send."""
    import numpy as np

    chain = _bases(value)
    owner = chain[-1]
    if type(owner) in (bytearray, array.array):
        return (owner, False), _address(np.frombuffer(owner, np.uint8))
    if not isinstance(owner, mmap.mmap):
        return None
    whole: Any = next((base for base in reversed(chain) if isinstance(base, np.memmap)), None)
    # A data set that is mapped from a file stays there, and writes to it go on reaching the file.
    if whole is None or whole.mode == "c" or not os.path.isfile(whole.filename or ""):
        return None
    mode = "r" if whole.mode == "r" else "r+"
    reopened = Call(_map_file, os.fspath(whole.filename), mode, whole.offset, whole.nbytes)
    return reopened, _address(whole)


def _map_file(path: str, mode: Literal["r", "r+"], offset: int, size: int) -> tuple[object, bool]:
    import numpy as np

    if os.path.getsize(path) < offset + size:  # NumPy would fill it up with zeros.
        raise OSError(f"{path} is shorter than when it was mapped")
    return np.memmap(path, np.uint8, mode, offset, (size,)), False


def _make_array(
    memory: tuple[Any, bool], shape: Any, dtype: Any, offset: int, strides: Any, writeable: bool
) -> Any:
    import numpy as np

    buffer, alone = memory
    value = np.ndarray(shape, dtype, buffer, offset, strides)
    if alone and value.nbytes < SMALL_BYTES and value.flags.c_contiguous:
        value = value.copy()  # It owns its memory again, and keeps no neighbours alive.
    if not writeable:
        value.flags.writeable = False
    return value


def copied_off_gpu(
    sender: Sender, owner: object, shape: tuple[int, ...], dtype: Any, read: Callable[[], Any]
) -> object:
    """Arrives as the array that `read` copies from a GPU, and which is not held meanwhile."""
    import numpy as np

    if not (size := math.prod(shape) * np.dtype(dtype).itemsize):
        return np.empty(shape, dtype)
    memory = sender.copy_off(owner, size, lambda: [read().reshape(-1).view(np.uint8).data])
    return Call(_make_array, memory, shape, np.dtype(dtype), 0, None, True)


def _as_subclass(plain: Any, cls: type) -> Any:
    return plain.view(cls)


def _object_view(value: Any, base: Any) -> Reduction | None:
    """An array of objects is pickled in band, so a view of one travels with its base."""
    if base is value or not base.flags.forc:
        return None
    offset = _address(value) - _address(base)
    if base.dtype.kind != "T":
        layout = (value.shape, value.dtype, offset, value.strides, value.flags.writeable)
        return _make_array, ((base, False), *layout)
    # NumPy makes views of variable-width strings only by indexing.
    step = 1 if value.flags.c_contiguous else value.strides[0] // base.itemsize
    if not step or not (value.flags.c_contiguous or value.ndim == 1):
        raise Refusal("a strided view of an array of variable-width strings")
    return _make_string_view, (base, offset // base.itemsize, step, value.size, value.shape)


def _make_string_view(base: Any, start: int, step: int, size: int, shape: Any) -> Any:
    return base.ravel("K")[start::step][:size].reshape(shape)


def _frame(sender: Sender, frame: Any) -> Reduction | None:
    """pandas shares memory between frames until one is written to, and pickles forget that."""
    counts = (getattr(block, "refs", None) for block in frame._mgr.blocks)
    if not any(count is not None and count.has_reference() for count in counts):
        return None
    make, args, state = frame.__reduce_ex__(5)[:3]
    return with_state(make, args, state, _fill_sharing_frame)


def _fill_sharing_frame(frame: Any, state: object) -> None:
    frame.__setstate__(state)
    # While this second frame lives, a write to the first one copies its memory beforehand.
    weakref.finalize(frame, id, frame.copy(deep=False))


RULES: dict[str, Rule] = {
    "numpy.ndarray": _array,
    "numpy.dtype": never_changes,
    "numpy.generic": never_changes,
    "numpy.ufunc": never_changes,
    "numpy._ArrayFunctionDispatcher": never_changes,
    "pandas.NDFrame": _frame,
}
