"""The data of a `fit`: how it reaches a job that runs Python, and what its batches look like."""

from __future__ import annotations

import inspect
import math
import os
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import keras
import numpy
from keras.src.trainers import data_adapters

from trainshed.errors import InvalidOption, Unsupported
from trainshed.fitting.batches import check_numbers
from trainshed.keras import GENERATORS
from trainshed.state import CannotTravel, settings

if TYPE_CHECKING:
    from trainshed.fitting.call import FitCall

USUAL_BATCH_SIZE = 32


def path_of(data: Any) -> str | None:
    """None for data that is not a file's name."""
    return os.path.expanduser(os.fsdecode(data)) if isinstance(data, str | os.PathLike) else None


def split_key(path: str) -> tuple[str, str | None]:
    """Reads "FILE.npz:KEY", as the trainer does."""
    file, mark, key = path.rpartition(".npz:")
    return (file + ".npz", key) if mark and not os.path.lexists(path) else (path, None)


def _is_list_of_numbers(data: Any) -> bool:
    """Several inputs come as a list, but a list of numbers is one array."""
    if not isinstance(data, list | tuple) or not data:
        return False
    return isinstance(data[0], int | float | numpy.generic) or _is_list_of_numbers(data[0])


def map_parts(change: Callable[[Any], Any], data: Any) -> Any:
    """Changes an array, or each of several. None stays."""
    if isinstance(data, dict):
        return type(data)({name: map_parts(change, each) for name, each in data.items()})
    if _is_list_of_numbers(data):
        return change(numpy.asarray(data))
    if type(data) in (list, tuple):
        return type(data)(map_parts(change, each) for each in data)
    return None if data is None else change(data)


def is_stream(data: Any) -> bool:
    """Whether it gives batches, and is not arrays or files."""
    return not (
        data is None
        or isinstance(data, list | tuple | dict)
        or hasattr(data, "__array__")
        or path_of(data) is not None
    )


@dataclass(frozen=True)
class _SavedArray:
    path: str
    # The array to take from a .npz file that has several, if the path names none.
    usual_key: str

    def load(self) -> Any:
        file, key = split_key(self.path)
        loaded = numpy.load(file, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, numpy.ndarray):
            return numpy.asarray(loaded)
        with loaded:
            if key is None:
                key = loaded.files[0] if len(loaded.files) == 1 else self.usual_key
            if key not in loaded.files:
                raise InvalidOption(
                    f"{file} has no array {key!r}; it has {', '.join(loaded.files)}"
                )
            return loaded[key]


class _Generator:
    """A generator that has not started, as the call that made it."""

    def __init__(self, generator: Any, name: str) -> None:
        if inspect.getgeneratorstate(generator) != inspect.GEN_CREATED:
            raise CannotTravel({name: "a generator that has started; pass a new one"})
        code, frame = generator.gi_code, generator.gi_frame
        values: dict[str, Any] = {
            key: _Generator(value, name) if inspect.isgenerator(value) else value
            for key, value in frame.f_locals.items()
        }
        closure = {key: values[key] for key in code.co_freevars if key in values}
        cells = tuple(types.CellType() for _ in code.co_freevars)
        for key, cell in zip(code.co_freevars, cells, strict=True):
            if key in closure:
                cell.cell_contents = closure[key]
        self.function = types.FunctionType(code, frame.f_globals, closure=cells)
        names, more_positional, more_named = inspect.getargs(code)
        self.args = [values[key] for key in names[: code.co_argcount]]
        self.args += values[more_positional] if more_positional else ()
        self.kwargs = {key: values[key] for key in names[code.co_argcount :]}
        self.kwargs |= values[more_named] if more_named else {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _start, (self.function, self.args, self.kwargs)


def _start(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def for_job(call: FitCall, data: Any, name: str) -> Any:
    def place(each: Any) -> Any:
        if inspect.isgenerator(each):
            return _Generator(each, name)
        if (path := path_of(each)) is None:
            return each
        saved = _SavedArray(path, name)
        return saved if call.job_sees(path) else saved.load()

    return map_parts(place, data)


def in_job(data: Any) -> Any:
    return map_parts(lambda each: each.load() if isinstance(each, _SavedArray) else each, data)


class Sample(NamedTuple):
    """What a batch looks like. Its arrays, which are `x`, `y` and any weights, have only shapes."""

    parts: tuple[Any, ...]
    batch_size: int


def _stand_in(shape: Any, dtype: Any) -> Any:
    check_numbers("the data", numpy.dtype(dtype))
    return numpy.empty((0, *shape[1:]))


def _sample_of_arrays(call: FitCall) -> Sample:
    lengths = []

    def describe(name: str, each: Any) -> Any:
        if (path := path_of(each)) is not None:
            each = _SavedArray(path, name).load()
        if not hasattr(each, "__array__"):
            raise Unsupported(f"{name} is a {type(each).__name__}, and not an array or a file")
        first = keras.ops.convert_to_numpy(each[:1]) if keras.ops.is_tensor(each) else each[:1]
        lengths.append(len(each))
        return _stand_in(numpy.shape(first), numpy.asarray(first).dtype)

    given = {"x": call.x, "y": call.y, "sample_weight": call.keywords.get("sample_weight")}
    parts = [map_parts(lambda a, n=name: describe(n, a), data) for name, data in given.items()]  # type: ignore[misc]
    steps = call.keywords.get("steps_per_epoch")
    usual = math.ceil(lengths[0] / steps) if steps else USUAL_BATCH_SIZE
    return Sample(tuple(parts), max(1, min(call.keywords.get("batch_size") or usual, lengths[0])))


def check_stream(data: Any) -> None:
    """Of a tf.data set it is known beforehand whether it gives plain arrays of numbers."""
    if not data_adapters.is_tf_dataset(data):
        return
    for spec in keras.tree.flatten(data.element_spec):
        if type(spec).__name__ not in ("TensorSpec", "NoneTensorSpec"):
            raise Unsupported(f"a {type(spec).__name__} in a tf.data set is not supported")
        if hasattr(spec, "dtype"):
            check_numbers("the data", numpy.dtype(spec.dtype.as_numpy_dtype))


def _declared_sample(dataset: Any) -> Sample | None:
    """Reads no element, which would first fill the set's shuffle buffers."""
    specs = [spec for spec in keras.tree.flatten(dataset.element_spec) if hasattr(spec, "shape")]
    if not all(spec.shape.rank and spec.shape[1:].is_fully_defined() for spec in specs):
        return None
    size, step = specs[0].shape[0], dataset
    while size is None and step is not None:
        size, step = getattr(step, "_batch_size", None), next(iter(step._inputs()), None)
    if size is None:
        return None
    parts = map_parts(
        lambda spec: numpy.empty((0, *spec.shape[1:])) if hasattr(spec, "shape") else None,
        dataset.element_spec,
    )
    return Sample(keras.utils.unpack_x_y_sample_weight(parts), int(size))


def _first_batch(data: Any) -> Sample:
    generators = settings.capture(only=GENERATORS)[0]
    try:
        batch = data[0] if isinstance(data, keras.utils.PyDataset) else next(iter(data))
    finally:
        settings.apply(generators)
    parts = map_parts(
        lambda each: numpy.asarray(each.cpu() if hasattr(each, "cpu") else each), batch
    )
    size = len(keras.tree.flatten(parts)[0])
    parts = map_parts(lambda array: _stand_in(array.shape, array.dtype), parts)
    return Sample(keras.utils.unpack_x_y_sample_weight(parts), size)


def sample_of(call: FitCall) -> Sample | None:
    """None if only the job can read the data."""
    data = call.x
    if inspect.isgenerator(data):
        return None
    check_stream(data)
    is_dataset = data_adapters.is_tf_dataset(data)
    is_known = is_dataset or isinstance(data, keras.utils.PyDataset)
    if is_stream(data) and not is_known and not data_adapters.is_torch_dataloader(data):
        raise Unsupported(f"x is a {type(data).__name__}, which is not supported")
    try:
        if not is_stream(data):
            return _sample_of_arrays(call)
        return (is_dataset and _declared_sample(data)) or _first_batch(data)
    except (Unsupported, InvalidOption):
        raise
    except Exception:  # Its files may be on the server alone. Any other fault recurs in the job.
        return None
