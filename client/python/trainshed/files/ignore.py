"""The patterns of .gitignore and .trainshedignore files, by Git's rules."""

import re
import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainshed.files.text import read_lines_if_present

_CLASSES = {
    "alnum": string.ascii_letters + string.digits,
    "alpha": string.ascii_letters,
    "blank": " \t",
    "cntrl": "".join(map(chr, [*range(32), 127])),
    "digit": string.digits,
    "graph": "".join(map(chr, range(33, 127))),
    "lower": string.ascii_lowercase,
    "print": "".join(map(chr, range(32, 127))),
    "punct": string.punctuation,
    "space": string.whitespace,
    "upper": string.ascii_uppercase,
    "xdigit": string.hexdigits,
}
_TOKEN = re.compile(r"\\.|\[[!^]?\]?(?:\[:[a-z]+:\]|\\.|[^]\\])*\]|.", re.DOTALL)
_BRACKET_ITEM = re.compile(r"\[:([a-z]+):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)
_NEVER = "(?!)"

# Whether one part of a path matches. None stands for "**": any number of parts.
_Glob = Callable[[str], object] | None


def _bracket_regex(token: str) -> str:
    negated = token[1] in "!^"
    members = ""
    for name, first, last in _BRACKET_ITEM.findall(token[1 + negated : -1]):
        if name and name not in _CLASSES:
            return _NEVER
        if last and first <= last:
            members += f"{re.escape(first)}-{re.escape(last)}"
        else:
            members += re.escape(_CLASSES[name] if name else first)
    return f"[{'^' * negated}{members}]" if members else _NEVER


def _token_regex(token: str) -> str:
    if token in ("[", "\\"):  # A bracket that is never closed, or an escape of nothing.
        return _NEVER
    if token.startswith("["):
        return _bracket_regex(token)
    return "." if token == "?" else re.escape(token[-1])


def _split(tokens: Sequence[str], separator: str) -> list[list[str]]:
    pieces: list[list[str]] = [[]]
    for token in tokens:
        if token == separator:
            pieces.append([])
        else:
            pieces[-1].append(token)
    return pieces


def _compile_glob(tokens: Sequence[str]) -> _Glob:
    if len(tokens) > 1 and set(tokens) == {"*"}:
        return None
    first, *others = ("".join(map(_token_regex, piece)) for piece in _split(tokens, "*"))
    # Each piece between stars is found once, at its first place, so that no pattern backtracks.
    middle = "".join(f"(?=(?P<p{n}>.*?{piece}))(?P=p{n})" for n, piece in enumerate(others[:-1]))
    return re.compile(first + middle + (f".*{others[-1]}" if others else ""), re.DOTALL).fullmatch


@dataclass(frozen=True)
class _Pattern:
    globs: tuple[_Glob, ...]
    negated: bool
    folders_only: bool

    @staticmethod
    def parse(line: str) -> "_Pattern | None":
        negated = line.startswith("!")
        tokens = _TOKEN.findall(line[negated:])
        while tokens[-1:] == [" "]:
            tokens.pop()
        if folders_only := tokens[-1:] == ["/"]:
            tokens.pop()
        if not tokens or line.startswith("#"):
            return None
        # A pattern with no slash matches a name at any depth.
        globs: list[_Glob] = [] if "/" in "".join(tokens) else [None]
        globs += map(_compile_glob, _split(tokens[tokens[0] == "/" :], "/"))
        # "folder/**" matches everything inside the folder, but not the folder itself.
        if globs[-1] is None:
            globs.append(_compile_glob(["*"]))
        return _Pattern(tuple(globs), negated, folders_only)

    def matches(self, parts: Sequence[str]) -> bool:
        last = self.globs[-1]
        if last and not last(parts[-1]):
            return False
        consumed = {0}
        for glob in self.globs:
            if glob is None:
                consumed = set(range(min(consumed), len(parts) + 1))
            else:
                consumed = {n + 1 for n in consumed if n < len(parts) and glob(parts[n])}
            if not consumed:
                return False
        return len(parts) in consumed


@dataclass(frozen=True)
class IgnoreRules:
    """The rules that bear on the entries of one folder."""

    # The folder's path, from the highest folder whose rules count.
    parts: tuple[str, ...] = ()
    # Weakest first, each with the depth of the folder that it was found in, and whether that was
    # in a .trainshedignore.
    patterns: tuple[tuple[int, bool, _Pattern], ...] = ()

    @staticmethod
    def of(folder: Path) -> "IgnoreRules":
        """In a checkout, the rules of the folders above count too."""
        own = IgnoreRules()._with_files_of(folder)
        top = next((f for f in [folder, *folder.parents][:-1] if (f / ".git").exists()), None)
        if top is None:
            return own
        excludes = read_lines_if_present(top / ".git/info/exclude")
        rules = IgnoreRules().with_lines(excludes)._with_files_of(top)
        for name in folder.relative_to(top).parts:
            # A checkout that ignores the folder itself has no rules that are meant for it.
            if rules.ignores(name, is_folder=True):
                return own
            top /= name
            rules = rules.enter(top)
        return rules

    def with_lines(self, lines: Iterable[str], *, own: bool = False) -> "IgnoreRules":
        added = [(len(self.parts), own, found) for found in map(_Pattern.parse, lines) if found]
        return IgnoreRules(self.parts, (*self.patterns, *added))

    def enter(self, child: Path) -> "IgnoreRules":
        return IgnoreRules((*self.parts, child.name), self.patterns)._with_files_of(child)

    def ignores(self, name: str, *, is_folder: bool, own_only: bool = False) -> bool:
        parts = (*self.parts, name)
        for depth, own, pattern in reversed(self.patterns):
            if own_only and not own:
                continue
            if (is_folder or not pattern.folders_only) and pattern.matches(parts[depth:]):
                return not pattern.negated
        return False

    def _with_files_of(self, folder: Path) -> "IgnoreRules":
        rules = self.with_lines(read_lines_if_present(folder / ".gitignore"))
        return rules.with_lines(read_lines_if_present(folder / ".trainshedignore"), own=True)
