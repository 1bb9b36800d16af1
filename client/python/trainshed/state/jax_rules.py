"""JAX's arrays, and the classes that the user has registered as pytrees."""

import inspect
import sys
from typing import Any

from trainshed.runtime.reach import is_users_module
from trainshed.state import numpy_rules
from trainshed.state.reduction import Reduction, Rule, Sender, arriving


def _array(sender: Sender, array: Any) -> Reduction:
    import jax.numpy as jnp
    import numpy as np

    sender.constant(array)
    device, *others = array.devices()
    if device.platform == "cpu":
        contents: object = np.asarray(array)
    else:
        # Of a copy, since JAX keeps what it has brought to the host for as long as the array.
        contents = numpy_rules.copied_off_gpu(
            sender, array, array.shape, array.dtype, lambda: np.asarray(jnp.copy(array))
        )
    place = (device.platform, device.id) if array.committed else None
    return _make_array, (contents, array.weak_type, place, bool(others))


def _make_array(contents: Any, weak: bool, place: tuple[str, int] | None, sharded: bool) -> Any:
    import jax

    known = jax.devices("cpu" if place[0] == "cpu" else None) if place else []
    devices = [each for each in known if (each.platform, each.id) == place]
    if sharded:
        arriving.remarks.append("is on one device, where it was spread over several")
    # Outside that mode, JAX would cut 64-bit numbers short without a word.
    mode = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    try:
        # JAX may go on using the array's memory, which others may share.
        array = jax.device_put(contents.copy(), devices[0] if devices else None)
    finally:
        jax.config.update("jax_enable_x64", mode)
    if weak:
        array.aval = array.aval.update(weak_type=True)
    return array


def _registry() -> dict[type, Any]:
    return getattr(sys.modules.get("jax._src.tree_util"), "_registry", {})


def registration_of(cls: type) -> tuple[str, tuple[Any, ...]] | None:
    """The function of `jax.tree_util` that registers the class as it is now, with its arguments."""
    if (entry := _registry().get(cls)) is None:
        return None
    flatten, unflatten = entry.to_iter, entry.from_iter
    if not any(is_users_module(getattr(each, "__module__", None)) for each in (cls, unflatten)):
        return None
    known = inspect.getclosurevars(flatten).nonlocals if inspect.isfunction(flatten) else {}
    if "data_fields" in known and "meta_fields" in known:
        return "register_dataclass", (known["data_fields"], known["meta_fields"])
    # JAX keeps the function that names a node's children only where it cannot be read.
    if with_keys := known.get("flatten_with_keys") or getattr(cls, "tree_flatten_with_keys", None):
        return "register_pytree_with_keys", (with_keys, unflatten)
    return "register_pytree_node", (flatten, unflatten)


def register(cls: type, registration: tuple[str, tuple[Any, ...]]) -> None:
    import jax

    if cls not in _registry():
        getattr(jax.tree_util, registration[0])(cls, *registration[1])


RULES: dict[str, Rule] = {"jaxlib.ArrayImpl": _array}
