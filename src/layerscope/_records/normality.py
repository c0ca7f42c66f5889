"""The answer to "Is this normal?": the `runs[].verdict` of a report."""

from dataclasses import dataclass
from typing import Literal

Answer = Literal["yes", "probably", "unlikely", "no", "unknown"]


@dataclass(frozen=True, slots=True)
class Verdict:
    """`message` gives the answer with its evidence. `outlook` says what the findings can save."""

    answer: Answer
    message: str
    outlook: str = ""
