"""The graph that TensorFlow traced from a function that was given to a tf.data set.

Tracing the function again would run the user's code, with today's values of its globals.
"""

import gc
from collections.abc import Iterator
from typing import Any

from trainshed.state.errors import Refusal

_PYTHON_CALLS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")


class Traced:
    """Stands for the function, and adds a call of its graph to the graph that is being traced."""

    __name__ = "traced"

    def __init__(self, wrapper: Any) -> None:
        """`wrapper` is the set's StructuredFunctionWrapper."""
        from tensorflow.core.framework import function_pb2

        function = wrapper.function
        library = function_pb2.FunctionDefLibrary()
        library.function.extend(function.graph.as_graph_def().library.function)
        library.function.append(function.function_def)
        self._library = library.SerializeToString()
        self._name = function.function_def.signature.name
        self._structures = (wrapper._input_structure, wrapper.output_structure)
        self._captured = [_owner_of(each, function.graph) for each in function.captured_inputs]
        self._python_functions = {
            token.s.decode(): _python_functions().get(token.s.decode())
            for token in _tokens(library)
        }

    def __call__(self, *args: Any) -> Any:
        import tensorflow as tf
        from tensorflow.core.framework import function_pb2
        from tensorflow.python.data.util import structure
        from tensorflow.python.saved_model import function_deserialization

        library = function_pb2.FunctionDefLibrary.FromString(self._library)
        for token in _tokens(library):
            token.s = _python_functions().insert(self._python_functions[token.s.decode()]).encode()
        function = function_deserialization.load_function_def_library(library)[self._name]
        takes, gives = self._structures
        inputs = structure.to_tensor_list(takes, args if type(takes) is tuple else args[0])
        function.add_to_graph(tf.compat.v1.get_default_graph())
        stateful = function.function_def.signature.is_stateful
        outputs = (tf.raw_ops.StatefulPartitionedCall if stateful else tf.raw_ops.PartitionedCall)(
            args=[*inputs, *map(_handle_of, self._captured)],
            Tout=structure.get_flat_tensor_types(gives),
            f=function,
        )
        for output, shape in zip(outputs, structure.get_flat_tensor_shapes(gives), strict=True):
            output.set_shape(shape)
        return structure.from_compatible_tensor_list(gives, outputs)

    @staticmethod
    def of(wrapper: Any) -> "Traced":
        if isinstance(wrapper._func, Traced):
            return wrapper._func
        if "_trainshed_traced" not in vars(wrapper):
            wrapper._trainshed_traced = Traced(wrapper)
        traced: Traced = wrapper._trainshed_traced
        return traced


# AutoGraph is to leave it as it is.
Traced.autograph_info__ = None  # type: ignore[attr-defined]


def _python_functions() -> Any:
    """A graph names a Python function by a token, which means nothing in another process."""
    from tensorflow.python.ops import script_ops

    return script_ops._py_funcs


def _tokens(library: Any) -> Iterator[Any]:
    nodes = (node for function in library.function for node in function.node_def)
    return (node.attr["token"] for node in nodes if node.op in _PYTHON_CALLS)


def _owner_of(captured: Any, graph: Any) -> object:
    """A tensor stands for itself, and a handle for its variable or its table."""
    from tensorflow.python.ops import lookup_ops

    if captured.dtype.name not in ("resource", "variant"):
        return captured
    for variable in graph.variables:
        if variable.handle is captured:
            return variable
    for table in gc.get_objects():
        is_table = issubclass(type(table), lookup_ops.LookupInterface)
        if is_table and table.resource_handle is captured:
            return table
    raise Refusal("a tf.data set whose function uses a TensorFlow resource")


def _handle_of(owner: Any) -> Any:
    return getattr(owner, "handle", getattr(owner, "resource_handle", owner))
