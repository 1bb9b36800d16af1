"""tf.data sets, which are made again step by step from the arguments that each step has kept."""

import inspect
from collections.abc import Iterator
from typing import Any

from trainshed.state.errors import Absent, Refusal, describe
from trainshed.state.graphs import Traced
from trainshed.state.reduction import (
    Reduction,
    Rule,
    Sender,
    arriving,
    blank,
    set_attributes,
    with_state,
)

# Making one of these neither reads nor writes. Each keeps an argument `x` as `_x`.
_PURE_STEPS = frozenset(
    f"{name}Dataset"
    for name in (
        *(
            "_Batch",
            "_ParallelBatch",
            "_PaddedBatch",
            "_DenseToSparseBatch",
            "_Rebatch",
            "_Unbatch",
        ),
        *("Cache", "_Prefetch", "_Repeat", "_Shard", "_Skip", "_Take", "_TakeWhile", "_Window"),
        *("_Map", "_ParallelMap", "_FlatMap", "_Interleave", "_ParallelInterleave", "_Filter"),
        *("_Concatenate", "_Zip", "_DirectedInterleave", "_GroupByWindow", "_Scan", "_Unique"),
        *("_Generator", "_TextLine", "_TFRecord", "_FixedLengthRecord", "ParallelInterleave"),
        *("_IgnoreErrors", "_AssertCardinality", "_Restructured", "_Range", "_Options", "_Random"),
        *("_Tensor", "_TensorSlice", "_Shuffle", "_Variant"),
    )
)
# A set that only hands on another has that under one of these names.
_INNER = ("_impl", "_mapped_dataset")
_OUTER = ("DatasetV2", "_DenseToRaggedDataset")
# `enumerate` and its like wrap a counter in a set that keeps nothing but its graph.
_COUNTING = {"Const", "_Retval", "RangeDataset", "RepeatDataset", "TakeDataset"}


def _dataset(sender: Sender, dataset: Any) -> Reduction:
    cls, own = type(dataset), vars(dataset)
    # Such as `class_names`, which Keras adds.
    added = {name: value for name, value in own.items() if not name.startswith("_")}
    for name in _INNER:
        if name in own:
            kept = {each: own[each] for each in (name, "_structure") if each in own}
            return _make, (_make_outer, (cls, name, kept | added), {}, "")
    for step in map(type, _steps(dataset)):
        if step.__name__ not in _PURE_STEPS and not step.__name__.endswith(_OUTER):
            raise Refusal(f"a tf.data set with a step that cannot be made again ({step.__name__})")
    if cls.__name__ == "_VariantDataset":
        args: tuple[Any, ...] = (_from_graph, (_graph_of(dataset), dataset.element_spec), {})
    elif cls.__name__ == "_ShuffleDataset":
        names = (
            "input_dataset",
            "buffer_size",
            "seed",
            "seed2",
            "reshuffle_each_iteration",
            "name",
        )
        args = (_make_shuffle, (), {name: own[f"_{name}"] for name in names})
    else:
        args = (cls, *_arguments(dataset))
    return with_state(_make, (*args, _difference(dataset)), added or None, _add_attributes)


def _arguments(dataset: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    from tensorflow.python.data.util import nest, structure

    own, kind = vars(dataset), type(dataset).__name__
    if kind == "_RangeDataset":
        return (own["_start"], own["_stop"], own["_step"]), {"output_type": own["_output_type"]}
    if kind == "_OptionsDataset":
        return (own["_input_dataset"], _Options(dataset._options_attr)), {}
    if kind == "_TensorDataset":
        return (structure.from_tensor_list(own["_structure"], own["_tensors"]),), {}
    if kind == "_TensorSliceDataset":
        whole = nest.map_structure(lambda spec: spec._batch(None), own["_structure"])
        return (structure.from_compatible_tensor_list(whole, own["_tensors"]),), {}
    own = {
        "_dataset": own.get("_input_dataset"),
        "_rerandomize_each_iteration": own.get("_rerandomize"),
        "_log_warning": False,
        "_sloppy": None,
        "_deterministic": None,
    } | own
    arguments = {}
    for name in inspect.signature(type(dataset).__init__).parameters:
        if f"_{name}" not in own or name == "self":
            continue
        value = own[f"_{name}"]
        if type(value).__name__ == "StructuredFunctionWrapper":
            value = Traced.of(value)
        elif name == "buffer_size":
            value = None if value is None else int(value)
        elif name == "deterministic" and isinstance(value, str):
            value = {"true": True, "false": False}.get(value)
        arguments[name] = value
    return (), arguments


def _graph_of(dataset: Any) -> bytes:
    import tensorflow as tf

    graph: bytes = dataset._as_serialized_graph().numpy()
    if others := {node.op for node in tf.compat.v1.GraphDef.FromString(graph).node} - _COUNTING:
        raise Refusal(f"a tf.data set with a step that cannot be made again ({min(others)})")
    return graph


def _from_graph(graph: bytes, element_spec: Any) -> Any:
    import tensorflow as tf

    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph)
    return tf.data.experimental.from_variant(variant, element_spec)


class _Options:
    """Arrives as these options."""

    def __init__(self, options: Any) -> None:
        self._content = options._to_proto().SerializeToString()

    def __reduce__(self) -> Reduction:
        return _make_options, (self._content,)


def _make_options(content: bytes) -> Any:
    import tensorflow as tf
    from tensorflow.core.framework import dataset_options_pb2

    options = tf.data.Options()
    options._from_proto(dataset_options_pb2.Options.FromString(content))
    return options


def _steps(dataset: Any) -> Iterator[Any]:
    yield dataset
    for earlier in dataset._inputs():
        yield from _steps(earlier)


def _difference(dataset: Any) -> str:
    """What TensorFlow knows of a step's past, and does not tell."""
    kind = type(dataset).__name__
    if kind == "_ShuffleDataset":
        seeded = bool(dataset._seed or dataset._seed2)
        if seeded and dataset._reshuffle_each_iteration:
            return "starts its shuffled orders again from the first"
        if not seeded and not dataset._reshuffle_each_iteration:
            return "is shuffled into another order, as it has no seed"
    if kind == "_RandomDataset":
        return "draws other random numbers"
    if (
        kind == "CacheDataset"
        and not dataset._filename.numpy()
        and any(map(_varies, _steps(dataset)))
    ):
        return "fills its cache anew, perhaps with other random choices"
    return ""


def _varies(step: Any) -> bool:
    graphs = (wrapper.function.graph for wrapper in step._functions())
    return type(step).__name__ == "_ShuffleDataset" or any(
        operation._is_stateful for graph in graphs for operation in graph.get_operations()
    )


def _make(make: Any, args: tuple[Any, ...], options: dict[str, Any], difference: str) -> Any:
    try:
        dataset = make(*args, **options)
    except Exception as error:  # It must not take along a model that it shares a layer with.
        what = f"a tf.data set that could not be made again ({describe(error)})"
        arriving.remarks.append(f"is without {what}")
        return Absent("", what)
    if difference:
        arriving.remarks.append(difference)
    return dataset


def _add_attributes(dataset: object, attributes: dict[str, Any]) -> None:
    if type(dataset) is not Absent:
        set_attributes(dataset, attributes)


def _make_outer(cls: type, inner: str, attributes: dict[str, Any]) -> Any:
    import tensorflow as tf

    dataset = blank(cls)
    vars(dataset).update(attributes, _input_dataset=attributes[inner], _name=None)
    tf.data.Dataset.__init__(dataset, attributes[inner]._variant_tensor)
    return dataset


def _make_shuffle(input_dataset: Any, seed: Any, seed2: Any, **options: Any) -> Any:
    """With both of its seeds, where the constructor would derive them from today's global seed."""
    import tensorflow as tf

    dataset = input_dataset.shuffle(seed=0, **options)
    dataset._seed, dataset._seed2 = seed, seed2
    dataset._variant_tensor_attr = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=input_dataset._variant_tensor,
        buffer_size=dataset._buffer_size,
        seed=seed,
        seed2=seed2,
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        reshuffle_each_iteration=dataset._reshuffle_each_iteration,
        **dataset._common_args,
    )
    return dataset


RULES: dict[str, Rule] = {"tensorflow.DatasetV2": _dataset}
