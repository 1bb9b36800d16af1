"""The check's findings, for people and as JSON."""

import dataclasses
import json
import textwrap
from dataclasses import dataclass, field
from typing import Literal, TextIO

EXIT_PASSED = 0
EXIT_FAILED = 1
EXIT_NO_GPU = 3


@dataclass(frozen=True)
class Finding:
    name: str
    promise: str
    result: Literal["pass", "fail", "skip"]
    # What was measured, what went wrong, or why it does not apply.
    detail: str
    seconds: float = 0
    evidence: str = ""


@dataclass
class Report:
    """Prints each finding to `screen` as it comes."""

    screen: TextIO
    machine: dict[str, object] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    # Why nothing could be checked.
    no_gpu: str = ""

    def say(self, text: str) -> None:
        print(text, file=self.screen, flush=True)

    def add(self, finding: Finding) -> None:
        self.findings.append(finding)
        self.say(f"{finding.result.upper()}  {finding.name}: {finding.promise}")
        self.say(textwrap.indent(f"{finding.detail} ({finding.seconds:.0f} s)", " " * 6))
        if finding.evidence:
            self.say(textwrap.indent(finding.evidence, "      | ", lambda _: True))

    def count(self, result: str) -> int:
        return sum(finding.result == result for finding in self.findings)

    @property
    def exit_status(self) -> int:
        if self.count("fail"):
            return EXIT_FAILED
        return EXIT_PASSED if self.count("pass") else EXIT_NO_GPU

    def conclusion(self) -> str:
        if self.exit_status == EXIT_NO_GPU:
            return f"Nothing was checked: {self.no_gpu or 'no chosen point applies here'}."
        return (
            f"{self.count('pass')} passed, {self.count('fail')} failed, and {self.count('skip')} "
            "could not be checked on this machine."
        )

    def as_json(self) -> str:
        words = {EXIT_PASSED: "pass", EXIT_FAILED: "fail", EXIT_NO_GPU: "not_checked"}
        content = {
            "result": words[self.exit_status],
            "summary": self.conclusion(),
            "machine": self.machine,
            "points": [dataclasses.asdict(finding) for finding in self.findings],
        }
        return json.dumps(content, indent=2)
