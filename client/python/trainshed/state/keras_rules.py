"""Keras 3's objects, attribute by attribute.

Keras pickles each object as a saved file of its own. That needs a `get_config` for custom layers,
copies whatever two objects share, and gives other bytes each time. Here they travel as ordinary
objects, and the tables that Keras keys by address are made again on arrival.
"""

import collections
import gc
import sys
from typing import Any

from trainshed.state.errors import Refusal
from trainshed.state.reduction import Reduction, Rule, Sender, blank, with_state

# Made again on first use.
_COMPILED = ("train_function", "test_function", "predict_function", "_eval_epoch_iterator")
# Set at the start of each call that reads them.
_PER_CALL = ("stop_predicting", "stop_evaluating")
_DEPENDENCIES = "_self_unconditional_checkpoint_dependencies"
_DEPENDENCY_NAMES = "_self_unconditional_dependency_names"
# An optimizer's sets and dictionaries of `_var_key(variable)`.
_KEYED_BY_VARIABLE = (
    "_trainable_variables_indices",
    "_var_to_optimizer_idx",
    "_exclude_from_weight_decay",
)


def _installation() -> str:
    import keras

    return f"Keras {keras.__version__} on {keras.backend.backend()}"


def _make(cls: type, installation: str) -> object:
    if installation != _installation():
        raise RuntimeError(f"it was made by {installation}, and this is {_installation()}")
    return blank(cls)


def _saveable(sender: Sender, value: Any) -> Reduction:
    state = {name: member for name, member in vars(value).items() if name not in _PER_CALL}
    if compiled := dict.fromkeys(name for name in _COMPILED if state.get(name) is not None):
        state |= compiled
        sender.traced(lambda: vars(value).update(compiled))
    if _DEPENDENCIES in state:
        # TensorFlow's checkpoints keep a list of attributes, the compiled ones among them.
        state[_DEPENDENCIES] = [each for each in state[_DEPENDENCIES] if each.name not in _COMPILED]
        state[_DEPENDENCY_NAMES] = {each.name: each.ref for each in state[_DEPENDENCIES]}
    if "_loss_ids" in state:
        # What the last call left, which after `fit` belongs to a graph.
        state["_losses"] = [loss for loss in state["_losses"] if not hasattr(type(loss), "graph")]
        state["_loss_ids"] = None
    if "_nodes_by_depth" in state:
        state["_nodes"] = None
        sender.later(_index_nodes, value, None)
    if "_trainable_variables_indices" in state:
        if "_exclude_from_weight_decay_cache" in state:
            state["_exclude_from_weight_decay_cache"] = {}
        names = [name for name in _KEYED_BY_VARIABLE if state.get(name)]
        tables = {name: _by_variable(value, state.pop(name)) for name in names}
        sender.later(_index_variables, value, tables)
    return with_state(_make, (type(value), _installation()), state, _fill)


def _fill(value: Any, state: dict[str, Any]) -> None:
    vars(value).update(state)
    if "_loss_ids" in state:
        vars(value)["_loss_ids"] = {id(loss) for loss in state["_losses"]}


def _index_nodes(function: Any, _: None) -> None:
    from keras.src.ops.function import make_node_key

    vars(function)["_nodes"] = {
        make_node_key(node.operation, node.operation._inbound_nodes.index(node))
        for nodes in function._nodes_by_depth.values()
        for node in nodes
    }


def _by_variable(optimizer: Any, table: Any) -> tuple[list[Any], list[Any] | None]:
    """The variables that are a table's keys, and its values if it has any."""
    import keras

    known = {optimizer._var_key(v): v for v in getattr(optimizer, "_trainable_variables", ())}
    if any(key not in known for key in table):
        # Before it is built, an optimizer has only the keys of the variables that it excludes.
        everything = (v for v in gc.get_objects() if issubclass(type(v), keras.Variable))
        known |= {optimizer._var_key(v): v for v in everything if v._value is not None}
    if isinstance(table, set):
        return [variable for key, variable in known.items() if key in table], None
    if any(key not in known for key in table):
        raise Refusal("an optimizer whose variables are gone")
    return [known[key] for key in table], list(table.values())


def _index_variables(optimizer: Any, tables: dict[str, Any]) -> None:
    for name, (variables, values) in tables.items():
        keys = map(optimizer._var_key, variables)
        vars(optimizer)[name] = (
            set(keys) if values is None else dict(zip(keys, values, strict=True))
        )


def _node(sender: Sender, node: Any) -> Reduction:
    # Following the links of a deep model at once would overflow the stack.
    sender.postpone(node)
    return blank, (type(node),)


def _tracker(sender: Sender, tracker: Any) -> Reduction:
    stored = {
        name: [value for value in tracker.config[name][1] if id(value) in ids]
        for name, ids in tracker.stored_ids.items()
    }
    state = vars(tracker) | {"stored_ids": stored}
    return with_state(blank, (type(tracker),), state, _fill_tracker)


def _fill_tracker(tracker: Any, state: dict[str, Any]) -> None:
    vars(tracker).update(state)
    tracker.stored_ids = {name: set(map(id, held)) for name, held in state["stored_ids"].items()}


def _tracked(sender: Sender, container: Any) -> Reduction:
    """These would report each item to a tracker that has not arrived yet."""
    items = list(container.items() if isinstance(container, dict) else container)
    return with_state(type(container), (), (items, vars(container)), _fill_tracked)


def _fill_tracked(container: Any, state: tuple[list[Any], dict[str, Any]]) -> None:
    items, attributes = state
    if isinstance(container, list):
        list.extend(container, items)
    elif isinstance(container, set):
        set.update(container, items)
    else:
        base: Any = collections.OrderedDict if hasattr(container, "move_to_end") else dict
        for key, item in items:
            base.__setitem__(container, key, item)
    vars(container).update(attributes)


def _policy(sender: Sender, policy: Any) -> Reduction | None:
    """All layers share the global policy, which would otherwise tie every model to the others."""
    if type(policy).__name__ not in ("DTypePolicy", "FloatDTypePolicy"):
        return None
    sender.constant(policy)
    return type(policy), (policy.name,)


def registered_name(definition: object) -> str | None:
    """The name that `register_keras_serializable` gave a class or a function."""
    registry = sys.modules.get("keras.src.saving.object_registration")
    names: dict[object, str] = getattr(registry, "GLOBAL_CUSTOM_NAMES", {})
    return names.get(definition)


def register(definition: object, name: str) -> None:
    from keras.src.saving import object_registration

    object_registration.GLOBAL_CUSTOM_OBJECTS[name] = definition
    object_registration.GLOBAL_CUSTOM_NAMES[definition] = name


RULES: dict[str, Rule] = {
    "keras.KerasSaveable": _saveable,
    # On PyTorch a layer is a Module before it is a KerasSaveable.
    "keras.TorchLayer": _saveable,
    "keras.Node": _node,
    "keras.Tracker": _tracker,
    "keras.TrackedList": _tracked,
    "keras.TrackedDict": _tracked,
    "keras.TrackedOrderedDict": _tracked,
    "keras.TrackedSet": _tracked,
    "keras.DTypePolicy": _policy,
}
