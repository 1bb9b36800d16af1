"""How each library's seeds and options are read and set."""

import contextlib
import functools
import os
import pickle
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainshed.state import imports, torch_devices


@dataclass(frozen=True)
class Setting:
    """`get` and `put` are given the module."""

    module: str
    get: Callable[[Any], object]
    put: Callable[[Any, Any], object]
    # It decides how values arrive, or cannot be changed once the library is in use.
    early: bool = False
    # It is often set for a `with` block only, so it means little in the middle of a cell.
    scoped: bool = False


def _get_random(random: Any) -> object:
    return random.getstate()


def _set_random(random: Any, state: Any) -> None:
    random.setstate(state)


def _get_numpy(random: Any) -> object:
    return pickle.dumps(random.get_state(legacy=False))


def _set_numpy(random: Any, pickled: bytes) -> None:
    state = pickle.loads(pickled)
    if state["bit_generator"] != type(random.get_bit_generator()).__name__:
        random.set_bit_generator(getattr(random, state["bit_generator"])())
    random.set_state(state)


def _get_printing(np: Any) -> object:
    return {name: value for name, value in np.get_printoptions().items() if name != "override_repr"}


def _matmul_precision(torch: Any) -> object:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # It was set for each backend by itself.
        return None


def _get_torch(torch: Any) -> object:
    return {
        "generator": bytes(torch.get_rng_state().tolist()),
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "matmul": _matmul_precision(torch),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "only_warn": torch.is_deterministic_algorithms_warn_only_enabled(),
        "next_hook": torch.utils.hooks.RemovableHandle.next_id,
    }


def _set_torch(torch: Any, state: dict[str, Any]) -> None:
    torch.set_rng_state(torch_devices.as_state(state["generator"]))
    torch.set_default_dtype(getattr(torch, state["dtype"]))
    if state["matmul"] not in (None, _matmul_precision(torch)):
        torch.set_float32_matmul_precision(state["matmul"])
    if state["deterministic"] != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(state["deterministic"], warn_only=state["only_warn"])
    # A new hook must not take the number of one that a model already has.
    handle = torch.utils.hooks.RemovableHandle
    handle.next_id = max(handle.next_id, state["next_hook"])


def _get_tensorflow(tf: Any) -> object:
    context = sys.modules["tensorflow.python.eager.context"].context_safe()
    if context is None or context._seed is None:
        return None
    return context._seed, context._rng.getstate()


def _set_tensorflow(tf: Any, state: Any) -> None:
    if state is not None:
        tf.random.set_seed(state[0])
        sys.modules["tensorflow.python.eager.context"].context()._rng.setstate(state[1])


def _get_keras(keras: Any) -> object:
    get = sys.modules["keras.src.backend.common.global_state"].get_global_attribute
    # Asking Keras for the policy would fix it, and a later `set_floatx` would come too late.
    policy, generator = get("dtype_policy"), get("global_seed_generator")
    return {
        "policy": policy and policy.name,
        "floatx": keras.config.floatx(),
        "epsilon": keras.config.epsilon(),
        "image_format": keras.config.image_data_format(),
        "seed": get("global_random_seed"),
        "generator": generator and generator.state.numpy().tolist(),
        # Without these a new layer would take the name of an old one.
        "names": dict(get("object_name_uids") or {}),
    }


def _set_keras(keras: Any, state: dict[str, Any]) -> None:
    put = sys.modules["keras.src.backend.common.global_state"].set_global_attribute
    keras.config.set_floatx(state["floatx"])
    put("dtype_policy", state["policy"] and keras.dtype_policies.get(state["policy"]))
    keras.config.set_epsilon(state["epsilon"])
    keras.config.set_image_data_format(state["image_format"])
    put("global_random_seed", state["seed"])
    generator = None
    if state["generator"]:
        generator = keras.random.SeedGenerator(0)
        generator.state.assign(state["generator"])
    put("global_seed_generator", generator)
    put("object_name_uids", defaultdict(int, state["names"]))


def _get_matplotlib(matplotlib: Any) -> object:
    # Reading `backend` in the usual way would choose one.
    current = dict.items(matplotlib.rcParams)
    return pickle.dumps({k: v for k, v in current if not k.startswith(("backend", "interactive"))})


def _set_matplotlib(matplotlib: Any, pickled: bytes) -> None:
    known = matplotlib.rcParams
    dict.update(known, {k: v for k, v in pickle.loads(pickled).items() if k in known})


def _get_gpu_generators(torch: Any) -> object:
    if torch.cuda.is_initialized():
        states = [bytes(state.tolist()) for state in torch.cuda.get_rng_state_all()]
        return torch.initial_seed(), states
    # They are handed on as they came, unless the user has seeded PyTorch since.
    return next((saved for saved in _gpu_generators if saved[0] == torch.initial_seed()), None)


def _set_gpu_generators(torch: Any, saved: tuple[int, list[bytes]] | None) -> None:
    """These calls wait for CUDA to start, and do not start it."""
    _gpu_generators[:] = [saved] if saved else []
    if saved:
        for index, state in enumerate(saved[1][: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(torch_devices.as_state(state), index)
    elif not torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(torch.initial_seed())


def _get_default_device(torch: Any) -> object:
    # Asking PyTorch would start CUDA.
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context and str(context.device)


def _set_default_device(torch: Any, device: str | None) -> None:
    if device != _get_default_device(torch):
        on_gpu = device is not None and device.startswith("cuda")
        torch.set_default_device(torch_devices.place_for(device) if device and on_gpu else device)


def _attributes(module: str, *paths: str) -> Setting:
    """Options that are attributes. One that this version lacks, or will not tell, is left out."""

    def get(root: Any) -> dict[str, object]:
        values = {}
        for path in paths:
            with contextlib.suppress(AttributeError, RuntimeError):
                values[path] = functools.reduce(getattr, path.split("."), root)
        return values

    def put(root: Any, values: dict[str, object]) -> None:
        now = get(root)
        for path, value in values.items():
            if now.get(path, value) != value:
                *holder, name = path.split(".")
                setattr(functools.reduce(getattr, holder, root), name, value)

    return Setting(module, get, put)


def _pair(module: str, getter: str, setter: str, **kinds: bool) -> Setting:
    """An option with a function that reads it, and one that takes what that returns."""

    def get(root: Any) -> object:
        return functools.reduce(getattr, getter.split("."), root)()

    def put(root: Any, value: object) -> None:
        if value != get(root):
            set_ = functools.reduce(getattr, setter.split("."), root)
            set_(**value) if isinstance(value, dict) else set_(value)

    return Setting(module, get, put, **kinds)


def _get_pandas(pandas: Any) -> dict[str, object]:
    config = sys.modules["pandas._config.config"]
    names = config._registered_options.keys() - config._deprecated_options.keys()
    # Reading each in the usual way would search all the others.
    return {
        name: functools.reduce(dict.__getitem__, name.split("."), config._global_config)
        for name in sorted(names)
    }


def _set_pandas(pandas: Any, options: dict[str, object]) -> None:
    now = _get_pandas(pandas)
    for name, value in options.items():
        if now.get(name, value) != value:
            pandas.set_option(name, value)


def _get_jax(jax: Any) -> dict[str, object]:
    # Which devices there are is for each job's own environment to say.
    return {name: value for name, value in jax.config.values.items() if "platform" not in name}


def _set_jax(jax: Any, options: dict[str, object]) -> None:
    now = _get_jax(jax)
    for name, value in options.items():
        if now.get(name, value) != value:
            jax.config.update(name, value)


class _NamedCategory(type):
    """Stands for a warning's class whose module has not been imported, and matches it by name."""

    def __subclasscheck__(cls, other: type) -> bool:
        return _name_of(cls) in map(_name_of, other.__mro__)


def _name_of(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__qualname__


def _get_filters(warnings: Any) -> object:
    return [(action, text, _name_of(kind), *rest) for action, text, kind, *rest in warnings.filters]


def _set_filters(warnings: Any, filters: list[tuple[Any, ...]]) -> None:
    def find(module: str, name: str) -> object:
        found = vars(sys.modules[module]).get(name) if module in sys.modules else None
        return found or _NamedCategory(name, (Warning,), {"__module__": module})

    warnings.resetwarnings()
    warnings.filters += [
        (action, text, find(*kind), *rest) for action, text, kind, *rest in filters
    ]


def loggers() -> dict[str, Any]:
    """By name, without those of the kernel itself."""
    logging = sys.modules.get("logging")
    named = list(logging.root.manager.loggerDict.items()) if logging else []
    return ({"": logging.root} if logging else {}) | {
        name: logger
        for name, logger in named
        if hasattr(logger, "handlers") and not name.startswith(_KERNELS_LOGGERS)
    }


def package_of_logger(name: str) -> str:
    """The module that sets the logger up, and so has to be imported first."""
    package = name.partition(".")[0]
    return package if package in sys.modules and package != "__main__" else "logging"


def _get_logging(logging: Any) -> object:
    levels: dict[str, dict[str, tuple[int, bool, bool]]] = defaultdict(dict)
    for name, logger in loggers().items():
        if logger.level or logger.handlers or logger.disabled or not logger.propagate or not name:
            levels[package_of_logger(name)][name] = (
                logger.level,
                logger.propagate,
                logger.disabled,
            )
    captures_warnings = logging._warnings_showwarning is not None
    return dict(levels), logging.root.manager.disable, logging._levelToName, captures_warnings


def _set_logging(logging: Any, state: tuple[Any, ...]) -> None:
    levels, disabled_level, level_names, captures_warnings = state

    def set_levels(loggers: dict[str, tuple[int, bool, bool]], _: object) -> None:
        for name, (level, propagates, disabled) in loggers.items():
            logger = logging.getLogger(name)
            logger.setLevel(level)
            logger.propagate, logger.disabled = propagates, disabled

    for package, of_package in levels.items():
        imports.when_imported(package, "log levels", functools.partial(set_levels, of_package))
    logging.disable(disabled_level)
    for level, name in level_names.items():
        logging.addLevelName(level, name)
    logging.captureWarnings(captures_warnings)


def _read_umask() -> int | None:
    # Setting it in order to read it would affect the files that other threads create.
    with contextlib.suppress(OSError):
        if found := re.search(rb"Umask:\s*([0-7]+)", Path("/proc/self/status").read_bytes()):
            return int(found[1], 8)
    return None


def _get_changed_umask(_: object) -> int | None:
    # A job on another machine has its own, which may be what keeps its files private.
    return None if (mask := _read_umask()) == _FIRST_UMASK else mask


def _set_umask(_: object, mask: int | None) -> None:
    if mask is not None:
        os.umask(mask)


def _get_start_method(multiprocessing: Any) -> object:
    return multiprocessing.get_start_method(allow_none=True)


def _set_start_method(multiprocessing: Any, method: str | None) -> None:
    if method:
        multiprocessing.set_start_method(method, force=True)


def _get_determinism(tf: Any) -> object:
    return sys.modules["tensorflow.python.framework.config"].is_op_determinism_enabled()


def _set_determinism(tf: Any, enabled: bool) -> None:
    if enabled:
        tf.config.experimental.enable_op_determinism()


def _set_anomalies(torch: Any, state: tuple[bool, bool]) -> None:
    torch.set_anomaly_enabled(*state)


_FIRST_UMASK = _read_umask()
_KERNELS_LOGGERS = ("IPKernelApp", "tornado", "traitlets", "parso")
_gpu_generators: list[tuple[int, list[bytes]]] = []

# In the order in which they are set. Stored snapshots have these names.
SETTINGS = {
    "jax": Setting("jax", _get_jax, _set_jax, early=True),
    "recursion limit": _pair("sys", "getrecursionlimit", "setrecursionlimit", early=True),
    "numpy.random": Setting("numpy.random", _get_numpy, _set_numpy),
    "NumPy's errors": _pair("numpy", "geterr", "seterr", scoped=True),
    "NumPy's printing": Setting(
        "numpy", _get_printing, lambda np, options: np.set_printoptions(**options), scoped=True
    ),
    "torch": Setting("torch", _get_torch, _set_torch),
    "PyTorch's gradient mode": _pair("torch", "is_grad_enabled", "set_grad_enabled", scoped=True),
    "PyTorch's GPU generators": Setting("torch", _get_gpu_generators, _set_gpu_generators),
    "PyTorch's default device": Setting("torch", _get_default_device, _set_default_device),
    "PyTorch's anomaly detection": Setting(
        "torch",
        lambda torch: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        _set_anomalies,
        scoped=True,
    ),
    "PyTorch's options": _attributes(
        "torch",
        *(
            f"backends.cudnn.{name}"
            for name in ("enabled", "benchmark", "deterministic", "allow_tf32")
        ),
        *("backends.cuda.matmul.allow_tf32", "backends.mkldnn.enabled"),
        *(
            f"_tensor_str.PRINT_OPTS.{name}"
            for name in ("precision", "threshold", "edgeitems", "linewidth", "sci_mode")
        ),
    ),
    "tensorflow": Setting("tensorflow", _get_tensorflow, _set_tensorflow),
    "TensorFlow's eager functions": _pair(
        "tensorflow", "config.functions_run_eagerly", "config.run_functions_eagerly"
    ),
    "TensorFlow's determinism": Setting("tensorflow", _get_determinism, _set_determinism),
    "keras": Setting("keras", _get_keras, _set_keras),
    "matplotlib": Setting("matplotlib", _get_matplotlib, _set_matplotlib),
    "pandas": Setting("pandas", _get_pandas, _set_pandas),
    "scikit-learn": _pair("sklearn", "get_config", "set_config", scoped=True),
    "decimal": Setting(
        "decimal",
        lambda decimal: decimal.getcontext(),
        lambda decimal, context: decimal.setcontext(context),
        scoped=True,
    ),
    "the start method": Setting("multiprocessing", _get_start_method, _set_start_method),
    "the sockets' timeout": _pair("socket", "getdefaulttimeout", "setdefaulttimeout"),
    "the CSV field limit": _pair("csv", "field_size_limit", "field_size_limit"),
    "umask": Setting("os", _get_changed_umask, _set_umask),
    "logging": Setting("logging", _get_logging, _set_logging),
    "warnings": Setting("warnings", _get_filters, _set_filters, scoped=True),
    "random": Setting("random", _get_random, _set_random),
}

# The libraries' functions whose whole effect is in the above, or in the values that they are given.
COVERED_CALLS = re.compile(
    r"seed|manual_seed(_all)?|set_(random_)?seed|seed_everything|(get|set)_rng_state(_all)?|set_?state"
    r"|seterr|set_printoptions|set_option|set_config|setrecursionlimit|setcontext|setdefaulttimeout"
    r"|set_default_(dtype|device)|set_grad_enabled|set_float32_matmul_precision|set_detect_anomaly"
    r"|use_deterministic_algorithms|enable_op_determinism|enable_x64|set_start_method"
    r"|set_(floatx|epsilon|image_data_format|global_policy|dtype_policy)|set_verbosity\w*"
    r"|set_(theme|style|context|palette|cmap)|register_(pytree_\w+|dataclass|static)"
    r"|register_(keras_serializable|parametrization|\w*magic\w*)"
    r"|set_next_input|disable|enable_grad"
)
