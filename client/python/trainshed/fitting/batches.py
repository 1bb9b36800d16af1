"""Puts the arrays of a batch in the built-in trainer's order, as Keras would match them up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras

from trainshed.errors import Unsupported

Shape = tuple[int, ...]


class Batch(NamedTuple):
    """Each list is in the model's flat order. An output may have None for a target or a weight."""

    inputs: list[Any]
    targets: list[Any]
    sample_weights: list[Any]

    def arrays(self) -> list[Any]:
        return [array for part in self for array in part if array is not None]

    def shapes(self) -> dict[str, list[Shape | None]]:
        """Of one example."""
        return {
            role: [None if array is None else tuple(array.shape[1:]) for array in part]
            for role, part in zip(self._fields, self, strict=True)
        }


def _in_order(role: str, data: Any, structure: Any, names: Sequence[str]) -> list[Any]:
    if isinstance(data, dict) and isinstance(structure, dict):
        if data.keys() != structure.keys():
            raise Unsupported(f"{role} has the keys {list(data)}, and the model {list(structure)}")
        data = {key: data[key] for key in structure}
        data = type(structure)(data) if hasattr(structure, "move_to_end") else data
    elif isinstance(data, dict):
        if not data.keys() >= set(names) or (role != "x" and len(data) != len(names)):
            raise Unsupported(f"{role} has the keys {list(data)}, and the model {list(names)}")
        data = [data[name] for name in names]
    elif role == "x" and isinstance(structure, dict) and list(structure) != sorted(structure):
        raise Unsupported(f"x is not a dict with the keys {list(structure)}")
    flat = list(keras.tree.flatten(data)) if isinstance(data, list | tuple | dict) else [data]
    if len(flat) != len(names):
        raise Unsupported(f"{role} has {len(flat)} arrays, and the model takes {len(names)}")
    return flat


class Arranger:
    """For a built Sequential or Functional model."""

    def __init__(self, model: Any) -> None:
        self._graph = getattr(model, "_functional", None) or model
        if not hasattr(self._graph, "_inputs_struct"):
            raise Unsupported(f"the model {model.name} has no graph of layers")
        self._input_names = [tensor.name for tensor in self._graph.inputs]
        self._output_names = list(self._graph.output_names)

    def arrange(self, x: Any, y: Any = None, sample_weight: Any = None) -> Batch:
        if y is None:
            raise Unsupported("data without targets is not supported")
        inputs = _in_order("x", x, self._graph._inputs_struct, self._input_names)
        if any(array is None for array in inputs):
            raise Unsupported("None among the inputs is not supported")
        outputs = (self._graph._outputs_struct, self._output_names)
        if isinstance(sample_weight, list | tuple | dict):
            weights = _in_order("sample_weight", sample_weight, *outputs)
        else:
            weights = [sample_weight] * len(self._output_names)
        targets = _in_order("y", y, *outputs)
        weights = [None if t is None else w for t, w in zip(targets, weights, strict=True)]
        return Batch(inputs, targets, weights)


def check_numbers(name: str, dtype: Any) -> None:
    if dtype.kind not in "biuf" and dtype.name != "bfloat16":
        raise Unsupported(f"{name} has the dtype {dtype}, and not one of real numbers")
