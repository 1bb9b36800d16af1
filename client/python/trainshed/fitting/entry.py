"""`trainshed.fit`: Keras's `model.fit`, as a job."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any, Literal

import keras

from trainshed.client import Client, connect, say
from trainshed.errors import InvalidOption, Unsupported
from trainshed.fitting import built_in, driven, model_file, python_job
from trainshed.fitting.call import FitCall
from trainshed.options import read_options

__all__ = ["fit"]

Engine = Literal["auto", "native", "keras"]


def fit(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    engine: Engine = "auto",
    seed: int | None = None,
    client: Client | None = None,
    **keywords: Any,
) -> Any:
    """Trains a compiled Keras model in a job, and returns its `History`.

    `x` and `y` are what `model.fit` takes, or paths of .npy or .npz files ("data.npz:key"). The
    other keywords are those of `model.fit`, and the job's options. The model's weights, its
    optimizer's state and the callbacks' attributes are updated only if the job succeeds; otherwise
    this raises JobFailed. An interrupt cancels the job.

    "native" uses the built-in trainer, and raises Unsupported for what that lacks. "keras" runs
    Keras itself in the job. "auto" is the first where it can be, and says so where it cannot.
    """
    if engine not in ("auto", "native", "keras"):
        raise InvalidOption(f"engine: {engine!r} is not 'auto', 'native' or 'keras'")
    if not isinstance(model, keras.Model):
        raise TypeError(f"the model is a {type(model).__name__}, not a Keras 3 model")
    if not model.compiled:
        raise ValueError("the model is not compiled; call model.compile(...) first")
    own = {*inspect.signature(model.fit).parameters, *inspect.signature(keras.Model.fit).parameters}
    options = {name: value for name, value in keywords.items() if name not in own}
    if read_options(options).get("nodes", 1) > 1:
        raise InvalidOption("nodes: fit trains on one node; for several, submit a script")

    with contextlib.nullcontext(client) if client else connect() as connected:
        for_keras = {name: value for name, value in keywords.items() if name in own}
        call = FitCall(connected, model, x, y, for_keras, options, seed)
        if engine != "keras":
            try:
                model_file.check_code(model)
                if built_in.needs_python(call):
                    return driven.fit(call, may_use_keras=engine == "auto")
                return built_in.fit(call)
            except Unsupported as error:
                if engine == "native":
                    raise
                say(f"training with Keras itself, not the built-in trainer: {error}")
        return python_job.fit_with_keras(call)
