"""Random cells, with crashes among them, leave what they leave in a plain ipykernel.

A variable may differ only if the notebook was told so. TRAINSHED_SEED=N replays one run.
"""

import ast
import json
import os
import random
import re
import sys

import pytest

from kernel_driver import SEGFAULT, Notebook

NAMES = [f"v{number}" for number in range(6)]
CONFIG = "rate = 1\ntable = {}\nclass Options:\n    size = 1\n"
PRELUDE = """
import collections, dataclasses, decimal, functools, logging, os, random, re, sys
import threading, warnings, numpy as np, config
random.seed(1); np.random.seed(2)
@dataclasses.dataclass(eq=False)
class Box:
    held: object
    made = []
def counter():
    count = 0
    def step():
        nonlocal count
        count += 1
        return count
    return step
def show(value, seen):
    "All that a program could tell of a value. `seen` numbers the objects that could be shared."
    if isinstance(value, (int, float, str, decimal.Decimal, type(None))):
        return repr(value)
    if id(value) in seen:
        return f"#{seen[id(value)][0]}"
    seen[id(value)] = (len(seen), value)
    if isinstance(value, np.ndarray):
        return [str(value.dtype), value.shape, value.sum().item(), str(value[:3])]
    if isinstance(value, dict):
        return [type(value).__name__, [[key, show(item, seen)] for key, item in value.items()]]
    if isinstance(value, (list, set, collections.deque)):
        return [type(value).__name__, [show(item, seen) for item in value]]
    if isinstance(value, Box):
        return ["Box", show(value.held, seen)]
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, functools.partial):
        return ["partial", show(list(value.args), seen)]
    cells = getattr(value, "__closure__", None) or ()
    return [type(value).__name__, [cell.cell_contents for cell in cells]]
def change(value, other):
    if isinstance(value, np.ndarray): value[::2] += 1
    elif isinstance(value, dict): value[f"k{len(value)}"] = other
    elif isinstance(value, (list, collections.deque)): value.append(other)
    elif isinstance(value, set): value.add(len(value) * 37); value.discard(min(value))
    elif isinstance(value, Box): value.held = other
    elif isinstance(value, np.random.Generator): value.random()
    elif callable(value): value()
def observe(names):
    seen = {}
    outside = [
        random.getstate()[1][-3:], np.random.get_state()[2], config.rate, config.Options.size,
        np.geterr(), decimal.getcontext().prec, sys.getrecursionlimit(), os.environ.get("FLAVOUR"),
        logging.getLogger("run").level, len(logging.getLogger("run").handlers), list(Box.made),
        [str(each[1]) for each in warnings.filters if each[2] is UserWarning], sorted(config.table),
    ]
    return repr([outside, {name: show(globals().get(name), seen) for name in names}])
v0 = v1 = v2 = v3 = v4 = v5 = None
"""
VALUES = [
    "[{n}]",
    "{{'a': {b}}}",
    "Box({b})",
    "{b}",
    "collections.defaultdict(list, a=[{n}])",
    "collections.deque([{b}], 3)",
    "set(range(0, {n} * 90, 9))",
    "np.arange({n} * 9000.0)",
    "{b}[1:] if isinstance({b}, np.ndarray) else np.random.rand(3)",
    "np.random.default_rng({n})",
    "counter()",
    "functools.partial(change, {b}, {n})",
    "random.random()",
    "decimal.Decimal({n}) / 7",
    "config.table",
    "threading.Lock()",
    "(n for n in range(3))",
    "Box(open(os.devnull))",
    "[{{'id': n}} for n in range(3000)][{n}:]",
]
STATEMENTS = [
    *["change({a}, {b})"] * 9,
    "config.rate = {n}",
    "config.Options.size += {n}",
    "config.table['n{n}'] = {n}",
    "Box.made.append({n})",
    "np.seterr(over=random.choice(['raise', 'ignore']))",
    "np.set_printoptions(precision={n})",
    "decimal.getcontext().prec = {n}",
    "sys.setrecursionlimit(3000 + {n})",
    "os.environ['FLAVOUR'] = '{n}'",
    "logging.getLogger('run').setLevel({n})",
    "logging.getLogger('run').addHandler(logging.StreamHandler())",
    "warnings.filterwarnings('ignore', 'w{n}', UserWarning)",
    "1 / 0",
]


def random_code(chance):
    def statement():
        form = (
            "{a} = " + chance.choice(VALUES) if chance.random() < 0.5 else chance.choice(STATEMENTS)
        )
        return form.format(a=chance.choice(NAMES), b=chance.choice(NAMES), n=chance.randint(1, 9))

    return "\n".join(statement() for _ in range(chance.randint(1, 4)))


@pytest.fixture
def plain(shed):
    folder = shed.home.parent / "jupyter/kernels/plain"
    folder.mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (folder / "kernel.json").write_text(json.dumps({"argv": command, "display_name": "plain"}))
    notebook = Notebook(shed, kernel_name="plain")
    yield notebook
    notebook.close()


def seeds():
    if chosen := os.environ.get("TRAINSHED_SEED"):
        return [int(chosen)]
    return [1, 2, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(3, 31))]


@pytest.mark.parametrize("seed", seeds())
def test_no_difference_goes_unlisted(shed, plain, open_notebook, seed):
    chance = random.Random(seed)
    (shed.workdir / "config.py").write_text(CONFIG)
    ours = open_notebook()

    def on_both(code):
        assert plain.run(code).reply["status"] == ours.run(code).reply["status"], code

    on_both(PRELUDE)
    compared = 0
    for _ in range(6):
        for _ in range(chance.randint(2, 8)):
            on_both(random_code(chance))
        death = chance.choice([SEGFAULT, "os.abort()", "os._exit(3)"])
        dead = ours.run(f"try:\n    exec({random_code(chance)!r})\nfinally:\n    {death}")
        ours.wait_until(lambda dead=dead: dead.recovery)
        lines = re.findall(r"(?m)^(?:Not restored|Changed): (.*?) \(", dead.recovery)
        listed = {name for line in lines for name in re.split(", | and ", line)}
        # What is listed is made anew on both sides, so that they go on alike.
        if "config.table" in listed:
            on_both("config.table = {}")
        assert listed <= {*NAMES, "config.table"}
        on_both("; ".join(f"{name} = None" for name in sorted(listed & set(NAMES))) or "pass")
        compared += len(NAMES) - len(listed)
        found, expected = (
            ast.literal_eval(each.run(f"observe({NAMES})").value) for each in (ours, plain)
        )
        assert found == expected
    assert compared > 12
