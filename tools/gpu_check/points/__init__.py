"""The points, in the order in which they run."""

from gpu_check.point import Point
from gpu_check.points import (
    enforce,
    failures,
    libraries,
    measure,
    notebook,
    parking,
    schedule,
    shell,
    trainer,
)

POINTS: tuple[Point, ...] = (
    *measure.POINTS,
    *enforce.POINTS,
    *shell.POINTS,
    *schedule.POINTS,
    *parking.POINTS,
    *failures.POINTS,
    *libraries.POINTS,
    *notebook.POINTS,
    *trainer.POINTS,
)
