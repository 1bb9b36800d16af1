"""What cells have done to IPython itself, which a new kernel does again."""

import ast
from typing import Any

from trainshed.state.errors import describe

# All that these magics do is to set something. The last two act on the modules that are loaded.
_BEFORE_VARIABLES = {
    "matplotlib",
    "config",
    "precision",
    "xmode",
    "colors",
    "alias",
    "alias_magic",
    "unalias",
    "automagic",
    "autocall",
    "autoawait",
    "pprint",
    "pdb",
}
_AFTER_VARIABLES = {"autoreload", "aimport"}


class ShellSettings:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._magics: list[list[str]] = []

    def note(self, source: str) -> None:
        """`source` is a cell that has run, as IPython has rewritten it."""
        if "run_line_magic" not in source:
            return
        try:
            statements = ast.parse(source).body
        except (SyntaxError, ValueError):
            return
        for statement in statements:
            match statement:
                case ast.Expr(
                    ast.Call(
                        ast.Attribute(attr="run_line_magic"),
                        [ast.Constant(str(name)), ast.Constant(str(line))],
                    )
                ):
                    if name in _BEFORE_VARIABLES | _AFTER_VARIABLES:
                        self._magics.append([name, line])

    def label(self) -> dict[str, Any]:
        return {
            "extensions": sorted(self._shell.extension_manager.loaded),
            "magics": list(self._magics),
            "futures": self._shell.compile.flags,
        }

    def before_variables(self, label: dict[str, Any]) -> dict[str, str]:
        """Returns why each thing that could not be done again failed."""
        self._magics = label.get("magics", [])
        self._shell.compile.flags |= label.get("futures", 0)
        # Extensions come first, as they may put variables of their own in the namespace.
        lost = self._run([["load_ext", name] for name in label["extensions"]])
        return lost | self._run([each for each in self._magics if each[0] in _BEFORE_VARIABLES])

    def after_variables(self) -> dict[str, str]:
        lost = self._run([each for each in self._magics if each[0] in _AFTER_VARIABLES])
        # This is when %autoreload notes the files' times, to compare them before the next cell.
        self._shell.events.trigger("post_execute")
        return lost

    def _run(self, magics: list[list[str]]) -> dict[str, str]:
        lost = {}
        for name, line in magics:
            try:
                self._shell.run_line_magic(name, line)
            except Exception as error:
                lost[f"%{name} {line}"] = describe(error)
        return lost
