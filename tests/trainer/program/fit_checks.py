"""For tests that compare `trainshed.fit` with `model.fit`, in a process that has Keras."""

import contextlib
import io
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

import trainshed
from keras_side import assert_close, state_of


@contextlib.contextmanager
def keras_process(backend):
    """Gives a function that runs a check as a server's user, in a process with that backend."""
    variables = {"KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "2"}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        # Now, or a test would take the process for one that it has left behind.
        pool.submit(os.getpid).result()
        yield lambda shed, check, *args: pool.submit(
            as_user, shed.env | variables, shed.workdir, check, *args
        ).result()


def on(*backends):
    """For a test whose fixture `process` takes a backend. Those after the first need --full."""
    more = [pytest.param(backend, marks=pytest.mark.full) for backend in backends[1:]]
    return pytest.mark.parametrize("process", [backends[0], *more], indirect=True)


def as_user(environment, folder, check, *args):
    with mock.patch.dict(os.environ, environment), contextlib.chdir(folder):
        return check(*args)


def printed(call):
    """What the call returned, and what it printed to stdout and to stderr."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        return call(), out.getvalue(), err.getvalue()


def assert_fits_alike(make, **options):
    """`make` takes "ours" or "theirs", and returns a model and the keywords of its fit.

    Returns those pairs, ours first, and what our fit printed to stderr.
    """
    ours, theirs = make("ours"), make("theirs")
    options = {"engine": "native"} | options
    history, _, said = printed(lambda: trainshed.fit(ours[0], **ours[1], **options))
    expected = printed(lambda: theirs[0].fit(**theirs[1]))[0]
    assert sorted(history.history) == sorted(expected.history)
    for name, values in expected.history.items():
        assert_close([history.history[name]], [values])
    assert history.epoch == expected.epoch
    assert_close(state_of(ours[0]), state_of(theirs[0]))
    return ours, theirs, said
