"""A `fit` in a job that runs Python, whether Keras or the built-in trainer makes its steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import keras

from trainshed import callback_state
from trainshed.fitting import callback_files, loop
from trainshed.fitting.sources import for_job, in_job
from trainshed.keras import Callback, assign_values, model_variables, values_of

if TYPE_CHECKING:
    from trainshed.fitting.call import FitCall
    from trainshed.job import Job

_ROLES = ("x", "y", "sample_weight")


@dataclass
class Work:
    """What the job is sent. Its parts travel together, so what they share stays shared."""

    model: Any
    # Those of `model.fit`, with the data. The callbacks are a flat list.
    keywords: dict[str, Any]
    seed: int | None
    # Keras's global settings.
    floatx: str
    epsilon: float
    containers: list[Any]
    detours: list[callback_files.Detour] | None

    @classmethod
    def of(cls, call: FitCall) -> Work:
        keywords = call.keywords | {"x": call.x, "y": call.y}
        keywords |= {
            role: for_job(call, keywords[role], role) for role in _ROLES if role in keywords
        }
        if isinstance(validation := keywords.get("validation_data"), tuple | list):
            roles = zip(validation, _ROLES, strict=False)
            keywords["validation_data"] = tuple(for_job(call, data, role) for data, role in roles)
        elif validation is not None:
            keywords["validation_data"] = for_job(call, validation, "validation_data")
        callbacks = keywords["callbacks"] = call.callbacks
        return cls(
            call.model,
            keywords,
            call.seed,
            keras.config.floatx(),
            keras.config.epsilon(),
            callback_state.containers_of(callbacks),
            None if call.runs_in_place else callback_files.plan_detours(callbacks),
        )

    def run(self, fit: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
        """In the job. `fit` takes the keywords, and returns the History."""
        model, keywords, given = self.model, dict(self.keywords), self.keywords["callbacks"]
        keras.config.set_floatx(self.floatx)
        keras.config.set_epsilon(self.epsilon)
        if self.seed is not None:
            keras.utils.set_random_seed(self.seed % 2**32)
        if self.detours is not None:
            callback_files.take_detours(self.detours, given)
        others = [each for each in given if not isinstance(each, Callback)]
        ours = [each for each in given if isinstance(each, Callback)] or [Callback()]
        ours[0].keep(others, self.containers)
        keywords["callbacks"] = others + ours
        keywords |= {role: in_job(keywords[role]) for role in _ROLES if role in keywords}
        if isinstance(validation := keywords.get("validation_data"), tuple):
            keywords["validation_data"] = tuple(map(in_job, validation))
        noted = callback_state.CallbackState(others, self.containers)
        history = fit(keywords)
        return {
            "build_config": model.get_build_config(),
            "model": values_of(model_variables(model)),
            "optimizer": values_of(model.optimizer.variables) if model.optimizer else None,
            "history": (dict(history.history), list(history.epoch), dict(history.params)),
            "callbacks": noted.changes(),
        }

    def finish(self, call: FitCall, job: Job[Any]) -> Any:
        """In the caller: waits for the job, and leaves things as `model.fit` would have."""
        result = call.result_of(job)
        model = self.model
        if not model.built:
            model.build_from_config(result["build_config"])
        assign_values(model_variables(model), result["model"])
        if result["optimizer"] is not None:
            if not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
            assign_values(model.optimizer.variables, result["optimizer"])
        others = [each for each in call.callbacks if not isinstance(each, Callback)]
        callback_state.apply(result["callbacks"], others, self.containers)
        for callback in others:
            vars(callback)["_model"] = model
        if self.detours is not None and others:
            callback_files.fetch(job, self.detours)
        return call.record(*result["history"])


def _train(model: Any, keywords: dict[str, Any], work: Work) -> dict[str, Any]:
    """The first two are in `work` too. As arguments they tell this job's size from others'."""
    # A subclass's `fit` may have other names for the data.
    return work.run(lambda given: model.fit(given.pop("x"), given.pop("y"), **given))


def drive_trainer(
    model: Any, keywords: dict[str, Any], work: Work, may_use_keras: bool
) -> dict[str, Any]:
    """As `_train`, with the built-in trainer."""
    seed = work.seed or 0
    return work.run(lambda complete: loop.fit(model, complete, seed, may_use_keras=may_use_keras))


def fit_with_keras(call: FitCall) -> Any:
    work = Work.of(call)
    job = call.client.submit(_train, (work.model, work.keywords, work), **call.job_options())
    return work.finish(call, job)
