"""TensorFlow's tensors, variables, functions and lookup tables."""

from typing import Any

from trainshed.state import numpy_rules
from trainshed.state.errors import Refusal
from trainshed.state.reduction import Reduction, Rule, Sender, never_changes, with_state
from trainshed.state.standard_rules import refuse


def _contents(sender: Sender, tensor: Any, owner: object) -> Any:
    if tensor.dtype.name in ("resource", "variant"):
        raise Refusal("a TensorFlow resource")
    if "GPU" in tensor.device and tensor.dtype.name != "string":
        shape, dtype = tuple(tensor.shape), tensor.dtype.as_numpy_dtype
        return numpy_rules.copied_off_gpu(sender, owner, shape, dtype, tensor._numpy)
    # Unlike `numpy()` this makes no copy. TensorFlow never writes to memory that is still held.
    return tensor._numpy()


def _make_tensor(contents: Any, dtype: str) -> Any:
    import numpy as np
    import tensorflow as tf

    # TensorFlow may go on using the array's memory, which others may share.
    return tf.constant(contents.copy() if isinstance(contents, np.ndarray) else contents, dtype)


def _tensor(sender: Sender, tensor: Any) -> Reduction:
    sender.constant(tensor)
    return _make_tensor, (_contents(sender, tensor, tensor), tensor.dtype.name)


def _variable(sender: Sender, variable: Any) -> Reduction:
    options = {
        "name": variable.name.rpartition(":")[0],
        "trainable": variable.trainable,
        "constraint": variable.constraint,
        "synchronization": variable.synchronization,
        "aggregation": variable.aggregation,
        "shape": variable.shape,
    }
    contents = _contents(sender, variable.value(), variable)
    return _make_variable, (contents, variable.dtype.name, options, _chosen_device(variable))


def _chosen_device(variable: Any) -> str:
    """Empty where TensorFlow would put it by itself: on the first GPU, if there is one."""
    import tensorflow as tf

    device = variable.device.rpartition("device:")[2]
    return device if device != "GPU:0" and tf.config.list_logical_devices("GPU") else ""


def _make_variable(contents: Any, dtype: str, options: dict[str, Any], device: str = "") -> Any:
    import tensorflow as tf

    with tf.device(device or None):
        return tf.Variable(_make_tensor(contents, dtype), **options)


def is_variable(value: object) -> bool:
    return type(value).__name__ == "ResourceVariable"


def _function(sender: Sender, function: Any) -> Reduction:
    """Its graphs hold this process's variables, so it is traced again."""
    options = {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
    }
    args = (function.python_function, options)
    sender.traced(lambda: vars(function).update(vars(_make_function(*args))))
    return _make_function, args


def _make_function(python_function: Any, options: dict[str, Any]) -> Any:
    import tensorflow as tf

    return tf.function(python_function, **options)


def _table(sender: Sender, table: Any) -> Reduction:
    keys, values = table.export()
    return _make_table, (hasattr(table, "insert"), keys, values, table._default_value)


def _make_table(mutable: bool, keys: Any, values: Any, default: Any) -> Any:
    import tensorflow as tf

    if not mutable:
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)
    table = tf.lookup.experimental.MutableHashTable(keys.dtype, values.dtype, default)
    table.insert(keys, values)
    return table


def _wrapper(sender: Sender, wrapper: Any) -> Reduction:
    """TensorFlow wraps a module's lists and dictionaries, whose items may lead back to it."""
    is_list = isinstance(wrapper, list)
    contents = wrapper._storage if is_list else wrapper.__wrapped__
    # In a cycle the contents are not all there the first time.
    sender.later(_fill_wrapper, wrapper, contents)
    return with_state(type(wrapper), ([] if is_list else {},), contents, _fill_wrapper)


def _fill_wrapper(wrapper: Any, contents: object) -> None:
    type(wrapper).__init__(wrapper, contents)


def _default_strategy(sender: Sender, strategy: object) -> Reduction:
    sender.constant(strategy)
    return _get_strategy, ()


def _get_strategy() -> Any:
    import tensorflow as tf

    return tf.distribute.get_strategy()


RULES: dict[str, Rule] = {
    "tensorflow.EagerTensor": _tensor,
    "tensorflow.ResourceVariable": _variable,
    "tensorflow.Function": _function,
    "tensorflow.StaticHashTable": _table,
    "tensorflow.MutableHashTable": _table,
    "tensorflow._DefaultDistributionStrategy": _default_strategy,
    "tensorflow.ListWrapper": _wrapper,
    "tensorflow._DictWrapper": _wrapper,
    "tensorflow.DType": never_changes,
    "tensorflow.IteratorBase": refuse("a tf.data iterator"),
    "tensorflow.SymbolicTensor": refuse("a tensor of a TensorFlow graph"),
    "tensorflow.StrategyBase": refuse("a distribution strategy"),
}
