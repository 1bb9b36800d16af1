"""Which of a notebook's variables some code may read."""

import ast
import re
import types
from collections.abc import Iterable
from dataclasses import dataclass, field

from trainshed.state.functions import uses_of

_SCOPES = (
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)
# Code that mentions one of these may have names in its strings. Magics and `!` use `get_ipython`.
_EVALUATORS = {"eval", "exec", "get_ipython", "query"}
_WHOLE_NAMESPACE = {"globals", "locals"}
_NAME = re.compile(r"[^\W\d]\w*")


@dataclass
class Reads:
    # Named outright, so the code cannot do without them.
    needed: set[str] = field(default_factory=set)
    # Perhaps read.
    wanted: set[str] = field(default_factory=set)
    wants_everything: bool = False
    # What the cell always binds, if it runs to its end.
    bound: set[str] = field(default_factory=set)
    # Every name and attribute, which tell what submodules it uses.
    words: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)

    def add_function(self, code: types.CodeType, *, needed: bool) -> None:
        """Adds what a function of the notebook's reads."""
        read = uses_of(code).globals
        self.wanted |= read
        if needed:
            self.needed |= read - self.bound
        self.add_indirect(code)

    def add_indirect(self, code: types.CodeType) -> None:
        uses = uses_of(code)
        self.words |= uses.words
        self.imports |= uses.imports
        self.wanted |= uses.deleted
        self.wants_everything |= not _WHOLE_NAMESPACE.isdisjoint(uses.globals)
        if not _EVALUATORS.isdisjoint(uses.words):
            mentioned = {name for text in uses.strings for name in _NAME.findall(text)}
            self.wanted |= mentioned
            self.words |= mentioned


def compile_part(tree: ast.Module | ast.Expression, filename: str) -> types.CodeType:
    mode = "exec" if isinstance(tree, ast.Module) else "eval"
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    code: types.CodeType = compile(tree, filename, mode, flags, dont_inherit=True)
    return code


def reads_of_cell(source: str, filename: str) -> Reads:
    """A name that the cell binds before it reads it is not among them. Raises SyntaxError."""
    tree = ast.parse(source, filename)
    reads = Reads()
    reads.add_indirect(compile_part(tree, filename))
    _Walk(reads.needed).all(tree.body, reads.bound)
    return reads


class _Walk:
    """Goes through code in the order in which it runs. `bound` has what is surely bound by then."""

    def __init__(self, read: set[str]) -> None:
        self._read = read

    def all(self, nodes: Iterable[ast.AST | None], bound: set[str]) -> set[str]:
        for node in nodes:
            if node is not None:
                self._one(node, bound)
        return bound

    def _one(self, node: ast.AST, bound: set[str]) -> None:
        if isinstance(node, _SCOPES):
            self._scope(node, bound)
            return
        match node:
            case ast.Name(name, ast.Load()):
                self._read |= {name} - bound
            case ast.Name(name, ast.Store()):
                bound.add(name)
            case ast.alias(name, asname):
                bound.add(asname or name.partition(".")[0])
            case ast.Assign(targets, value):
                self.all([value, *targets], bound)
            case ast.AugAssign(ast.Name(name), _, value):
                self.all([ast.Name(name, ast.Load()), value], bound)
            case ast.AnnAssign(target, annotation, value):
                self.all([value, annotation, target], bound if value else set(bound))
            case ast.NamedExpr(target, value):
                self.all([value, target], bound)
            case ast.If(test, body, orelse):
                self.all([test], bound)
                bound |= self.all(body, set(bound)) & self.all(orelse, set(bound))
            case ast.For(target, items, body, orelse) | ast.AsyncFor(target, items, body, orelse):
                self.all([items], bound)
                self.all([target, *body], set(bound))
                self.all(orelse, set(bound))
            case ast.With(items, body) | ast.AsyncWith(items, body):
                # A context manager can swallow an exception, and so skip the rest of the body.
                self.all(body, set(self.all(items, bound)))
            case ast.While(test, body, orelse):
                self.all(body, set(self.all([test], bound)))
                self.all(orelse, set(bound))
            case ast.Try(body, handlers, orelse, last):
                self.all([*body, *orelse], set(bound))
                for handler in handlers:
                    self.all([handler.type, *handler.body], bound | {handler.name or ""})
                self.all(last, bound)
            case ast.Import() | ast.ImportFrom() | ast.withitem() | ast.Tuple() | ast.Starred():
                self.all(ast.iter_child_nodes(node), bound)
            case _:
                # Any of its parts may be skipped.
                for child in ast.iter_child_nodes(node):
                    self._one(child, set(bound))

    def _scope(self, node: ast.stmt | ast.expr, bound: set[str]) -> None:
        """The compiler knows which names are local. A function may be called at once."""
        tree = ast.Module([node], []) if isinstance(node, ast.stmt) else ast.Expression(node)
        self._read |= uses_of(compile_part(tree, "")).globals - bound
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            bound.add(node.name)
