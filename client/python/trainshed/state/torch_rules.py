"""PyTorch's tensors, with their storages shared as before, and the objects that hold them."""

import functools
import io
from collections.abc import Iterator
from typing import Any

from trainshed.state import torch_devices
from trainshed.state.memory import SMALL_BYTES
from trainshed.state.reduction import (
    Call,
    Reduction,
    Rule,
    Sender,
    arriving,
    blank,
    never_changes,
    set_attributes,
    with_state,
)

_WIDEST_ELEMENT = 16
NO_GRAPH = "has its value, but no longer the graph that `backward` needs"


def _storage(sender: Sender, storage: Any) -> Reduction:
    size, address = storage.nbytes(), storage.data_ptr()
    if size == 0:
        on_cpu: Reduction = (type(storage), ())
    elif storage.device.type == "cpu":
        alignment = min(_WIDEST_ELEMENT, address & -address)
        on_cpu = (_make_storage, (sender.span(address, size, alignment, storage),))
    else:
        copy = sender.copy_off(storage, size, lambda: torch_devices.pieces_of(storage))
        on_cpu = (_make_storage, (copy,))
    if home := torch_devices.home_of(storage):
        return torch_devices.move_storage, (Call(on_cpu[0], *on_cpu[1]), home)
    return on_cpu


def _make_storage(memory: tuple[memoryview, bool]) -> Any:
    import torch

    buffer, alone = memory
    storage = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    # Only a storage that owns its memory can be resized.
    return storage.clone() if alone and len(buffer) < SMALL_BYTES else storage


def _typed_storage(sender: Sender, storage: Any) -> Reduction:
    return _make_typed_storage, (storage._untyped_storage, storage.dtype)


def _make_typed_storage(storage: Any, dtype: Any) -> Any:
    import torch

    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _tensor(sender: Sender, tensor: Any) -> Reduction | None:
    import torch

    ordinary = (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    )
    if tensor.device.type not in ("cpu", "meta"):
        sender.needs_parent()
    if tensor.grad_fn is not None:
        return with_state(
            _as_computed, (tensor.detach(),), dict(vars(tensor)) or None, set_attributes
        )
    if not ordinary:
        return None
    if tensor.grad is not None:
        torch_devices.share_home(tensor, tensor.grad)
    layout = (tensor.storage_offset(), tuple(tensor.size()), tensor.stride())
    args = (type(tensor), tensor.untyped_storage(), tensor.dtype, layout)
    learns = tensor.requires_grad
    hooks = (tensor._backward_hooks, getattr(tensor, "_post_accumulate_grad_hooks", None))
    state = (
        tensor.grad,
        [list(kind.values()) if kind and learns else [] for kind in hooks],
        dict(vars(tensor)),
    )
    flags = (learns, tensor.is_conj(), tensor.is_neg())
    return with_state(_make_tensor, (*args, *flags), state, _fill_tensor)


def _make_tensor(
    cls: Any, storage: Any, dtype: Any, layout: Any, learns: bool, conjugate: bool, negative: bool
) -> Any:
    import torch

    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
    if conjugate:
        tensor = tensor.conj()
    if negative:
        tensor = tensor._neg_view()
    return tensor.requires_grad_(learns) if cls is torch.Tensor else cls(tensor, learns)


def _fill_tensor(tensor: Any, state: tuple[Any, ...]) -> None:
    gradient, (before, after), attributes = state
    if gradient is not None:
        tensor.grad = gradient
    for hook in before:
        tensor.register_hook(hook)
    for hook in after:
        tensor.register_post_accumulate_grad_hook(hook)
    vars(tensor).update(attributes)


def _as_computed(tensor: Any) -> Any:
    """Merely detached, it would leave its share out of a gradient without a word."""
    import torch

    if not arriving.for_notebook:
        return tensor
    arriving.remarks.append(NO_GRAPH)
    with torch.enable_grad():
        return _lost_graph().apply(torch.empty(0, device="cpu", requires_grad=True), [tensor])


@functools.cache
def _lost_graph() -> Any:
    import torch

    class LostGraph(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: object, anchor: object, held: list[Any]) -> Any:
            return held[0]

        @staticmethod
        def backward(context: object, gradient: object) -> None:
            raise RuntimeError(
                "this needs the graph of a tensor that was computed in another process, and only "
                "its value came along; compute that tensor again, or detach it"
            )

    return LostGraph


def _module(sender: Sender, module: Any) -> Reduction | None:
    """A parametrized module has a class of its own, which refuses to be pickled."""
    cls = type(module)
    if not cls.__name__.startswith("Parametrized") or "__getstate__" not in vars(cls):
        return None
    names = [name for name, member in vars(cls).items() if isinstance(member, property)]
    return with_state(blank, cls.__bases__, (dict(vars(module)), names), _parametrize)


def _parametrize(module: Any, state: tuple[dict[str, Any], list[str]]) -> None:
    from torch.nn.utils import parametrize

    vars(module).update(state[0])
    parametrize._inject_new_class(module)
    for name in state[1]:
        parametrize._inject_property(module, name)


def _scripted_tensors(module: Any) -> Iterator[tuple[str, Any, str]]:
    """Each as the name of the submodule, that submodule, and the tensor's name in it."""
    for path, part in getattr(module, "named_modules", tuple)():
        for name, _ in (*part._parameters.items(), *part._buffers.items()):
            if part._c.getattr(name) is not None:
                yield path, part, name


def _scripted(sender: Sender, module: Any) -> Reduction:
    """The code goes in TorchScript's archive. The weights go apart, as an optimizer shares them."""
    import torch

    sender.needs_parent()
    places = list(_scripted_tensors(module))
    weights = {(path, name): part._c.getattr(name) for path, part, name in places}
    archive = io.BytesIO()
    try:
        for _, part, name in places:
            part._c.setattr(name, torch.empty(0, device="cpu"))
        torch.jit.save(module, archive)
    finally:
        for path, part, name in places:
            part._c.setattr(name, weights[path, name])
    return with_state(_load_scripted, (archive.getvalue(),), weights or None, _fill_scripted)


def _load_scripted(archive: bytes) -> Any:
    import torch

    on_gpu = arriving.uses_gpu and torch.cuda.device_count()
    return torch.jit.load(io.BytesIO(archive), map_location=None if on_gpu else "cpu")


def _fill_scripted(module: Any, weights: dict[tuple[str, str], Any]) -> None:
    for path, part, name in list(_scripted_tensors(module)):
        part._c.setattr(name, weights[path, name])


def _loader(sender: Sender, loader: Any) -> Reduction | None:
    """Persistent workers are started again by the next epoch."""
    if vars(loader).get("_iterator") is None:
        return None
    return with_state(blank, (type(loader),), vars(loader) | {"_iterator": None}, set_attributes)


def _optimizer(sender: Sender, optimizer: Any) -> Reduction | None:
    """PyTorch's own pickle keeps three attributes, and drops hooks and what a subclass added."""
    import torch

    cls: Any = type(optimizer)
    for parameter, moments in vars(optimizer).get("state", {}).items():
        for moment in moments.values() if isinstance(moments, dict) else ():
            if torch.is_tensor(parameter) and torch.is_tensor(moment):
                torch_devices.share_home(parameter, moment)
    if cls.__getstate__ is not torch.optim.Optimizer.__getstate__:
        return None
    return blank, (cls,), dict(vars(optimizer))


RULES: dict[str, Rule] = {
    "torch.Tensor": _tensor,
    "torch.UntypedStorage": _storage,
    "torch.TypedStorage": _typed_storage,
    "torch.Optimizer": _optimizer,
    "torch.Module": _module,
    "torch.ScriptModule": _scripted,
    "torch.ScriptFunction": _scripted,
    "torch.DataLoader": _loader,
    "torch.Generator": torch_devices.generator,
    "torch.device": torch_devices.device,
    "torch.Size": never_changes,
}
