"""Dependencies point one way."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

from harness import ROOT


def includes_of(path):
    return re.findall(r'^#include "([^"]+)"', path.read_text(), re.MULTILINE)


def sources(*folders):
    return [path for folder in folders for path in (ROOT / folder).rglob("*.[ch]*") if is_cxx(path)]


def is_cxx(path):
    return path.suffix in (".cc", ".h")


def assert_no_cycle(graph):
    assert any(graph.values())
    graphlib.TopologicalSorter({node: needs - {node} for node, needs in graph.items()}).prepare()


def test_no_folders_include_each_other():
    def part(path):
        """The server's and the scheduler's folders count one by one."""
        folders = Path(path).parent.parts
        return "/".join(
            folders[:2] if folders[:1] in (("server",), ("scheduler",)) else folders[:1]
        )

    graph = {}
    for path in sources("base", "client", "scheduler", "server", "worker"):
        graph.setdefault(part(path.relative_to(ROOT)), set()).update(map(part, includes_of(path)))
    assert_no_cycle(graph)


def test_only_the_server_itself_chooses_a_pool_or_an_executor():
    choices = ("scheduler/host/", "scheduler/cluster/", "server/executor/local/")
    choices += ("server/executor/kubernetes/",)
    choosers = {
        str(path.relative_to(ROOT))
        for path in sources("scheduler", "server")
        if any(name.startswith(choices) for name in includes_of(path))
    }
    assert {name for name in choosers if not name.startswith(choices)} == {"server/server.cc"}


@pytest.mark.parametrize("package", ["client/python/trainshed", "tools/gpu_check"])
def test_no_modules_import_each_other(package):
    top = (ROOT / package).parent
    modules = {
        ".".join(path.relative_to(top).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / package).rglob("*.py")
    }
    graph = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                whole = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name] |= {each if each in modules else node.module for each in whole}
    assert_no_cycle(graph)
