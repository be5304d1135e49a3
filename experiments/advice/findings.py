"""A finding names one likely cause, with its evidence and something to try."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

_WIDTH = 110


@dataclass(frozen=True)
class Finding:
    """`kind` is a fixed name, such as `no_reward`. `message` says what was seen, with the numbers in `evidence`."""

    kind: str
    message: str
    advice: str
    evidence: Mapping[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [*f"{self.kind}: {self.message}".splitlines(), f"Try: {self.advice}"]
        options = {"subsequent_indent": "  ", "break_long_words": False, "break_on_hyphens": False}
        return "\n  ".join(textwrap.fill(line, _WIDTH, **options) for line in lines)  # type: ignore[arg-type]


def describe_findings(findings: Sequence[Finding]) -> str:
    return "\n\n".join(map(str, findings)) or "No findings."
