"""Gathers the cases of every *_cases.py beside it."""

import importlib
from pathlib import Path


def _gathered(table):
    cases = {}
    for path in sorted(Path(__file__).parent.glob("*_cases.py")):
        if path.stem != __name__:
            more = getattr(importlib.import_module(path.stem), table, {})
            assert not cases.keys() & more.keys(), "two cases have one name"
            cases |= more
    return cases


CASES, DIFFERENTIATED, REFUSED = map(_gathered, ("CASES", "DIFFERENTIATED", "REFUSED"))
