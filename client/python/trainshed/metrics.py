"""Writes and reads a job's lines of metrics. Outside a job, writing does nothing."""

import json
import os
import sys
import warnings
from typing import Any


def _plain(value: Any) -> Any:
    """A number or a list for a tensor of any framework, without importing one."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "numpy"):
        return value.numpy()
    return float(value) if hasattr(value, "__float__") else str(value)


def report(**values: Any) -> None:
    """Records one line of metrics, such as `report(step=3, total_steps=100, loss=0.2)`.

    It is also a sign of life, for hang detection. Any thread or process of the job may call it.
    """
    if not (path := os.environ.get("TRAINSHED_METRICS")):
        return
    line = json.dumps(values, default=_plain, separators=(",", ":")).encode() + b"\n"
    try:
        # One unbuffered append, so that lines never mix and a crash loses none.
        with open(path, "ab", buffering=0) as file:
            file.write(line)
    except OSError as error:
        # Training is worth more than its curve.
        if not sys.is_finalizing():
            warnings.warn(f"cannot report metrics: {error}", RuntimeWarning, stacklevel=2)


def parse_metrics(line: bytes) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they travel as text."""
    non_numbers = ("NaN", "Infinity", "-Infinity")
    return {k: float(v) if v in non_numbers else v for k, v in json.loads(line).items()}
