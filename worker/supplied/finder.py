"""Stands on every job's PYTHONPATH as `trainshed`, and hands over to the real package.

That is the job's own if it has one, which PYTHONPATH alone would hide, and else the server's copy.
"""

import importlib
import os
import sys

_here = os.path.dirname(os.path.realpath(__file__))
_supplied = os.path.dirname(_here)
sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != _supplied]
sys.path.append(os.path.join(_here, "fallback"))
del sys.modules["trainshed"]
importlib.import_module("trainshed")
