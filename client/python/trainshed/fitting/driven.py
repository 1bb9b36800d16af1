"""Has the built-in trainer do a `fit` that needs Python beside it, for data or callbacks."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

import keras
from keras.src.trainers.epoch_iterator import EpochIterator

from trainshed.errors import InvalidOption, JobFailed, Unsupported
from trainshed.files.temporary import scratch_folder
from trainshed.fitting import model_file
from trainshed.fitting.batches import Arranger
from trainshed.fitting.call import INPUTS, FitCall, submitted
from trainshed.fitting.python_job import Work, drive_trainer
from trainshed.fitting.sources import USUAL_BATCH_SIZE, check_stream, sample_of
from trainshed.fitting.steps import bytes_of
from trainshed.function import Call
from trainshed.runtime import drive
from trainshed.units import MIB

# For a dimension that the model leaves open, where the data cannot be looked at.
_GUESSED_LENGTH = 128
# What the job is expected to hold beside the trainer: a framework, and copies of the weights in the
# model, its optimizer and a checkpoint. Its budget can grow from there.
_PYTHONS_MEMORY = 768 * MIB
_COPIES_OF_WEIGHTS = 6


class _DrivingCall(Call):
    RUNNER = drive.__name__


def _guess_shapes(model: Any) -> dict[str, Any]:
    """The trainer takes the targets' from the outputs."""
    shapes = (each.shape[1:] for each in model.inputs)
    return {"inputs": [[size or _GUESSED_LENGTH for size in shape] for shape in shapes]}


def _build(call: FitCall, x: Any) -> None:
    if not hasattr(x, "shape"):
        raise Unsupported("for this data the model needs a keras.Input, or to be built first")
    shape = x.shape
    # A tf.data set knows which of its dimensions vary.
    if (specs := getattr(call.x, "element_spec", None)) and specs[0].shape.rank:
        shape = specs[0].shape
    call.model.build((None, *shape[1:]))


def fit(call: FitCall, *, may_use_keras: bool) -> Any:
    """Raises Unsupported with the model unchanged. Once the job has started, that is only for a
    batch or a callback's change that could not be foreseen, and only unless it `may_use_keras`."""
    model, keywords = call.model, call.keywords
    if not hasattr(EpochIterator, "reset"):
        raise Unsupported(f"data sets and callbacks need a newer Keras than {keras.__version__}")
    check_stream(keywords.get("validation_data"))
    sample = sample_of(call)
    if not model.built:
        _build(call, sample and sample.parts[0])
    arranger = Arranger(model)
    shapes = arranger.arrange(*sample.parts).shapes() if sample else _guess_shapes(model)
    size = sample.batch_size if sample else keywords.get("batch_size") or USUAL_BATCH_SIZE
    validates = keywords.get("validation_data") is not None or keywords.get("validation_split")
    expected = shapes | {
        "batch_size": size,
        "validation_batch_size": (keywords.get("validation_batch_size") or size)
        if validates
        else 0,
        "other_bytes": _PYTHONS_MEMORY + _COPIES_OF_WEIGHTS * bytes_of(model.weights),
    }
    args = [f"--driven={json.dumps(expected)}", *call.common_flags(), INPUTS + "model"]
    with scratch_folder() as folder:
        model_file.save(model, folder / "model.keras")
        work = Work.of(dataclasses.replace(call, seed=call.seed_or_drawn()))
        driver = _DrivingCall(drive_trainer, (model, work.keywords, work, may_use_keras), None)
        files = {"model": folder / "model.keras"}
        try:
            job = submitted(
                lambda: call.client.submit_trainer(args, files, driver, **call.job_options())
            )
        except InvalidOption as error:
            if sample or "--memory" in str(error) or "--gpu-memory" in str(error):
                raise
            raise Unsupported(f"the shapes of the data are not known, and {error}") from None
    try:
        return work.finish(call, job)
    except JobFailed as error:
        if isinstance(error.__cause__, Unsupported):
            raise Unsupported(str(error.__cause__)) from error
        raise
