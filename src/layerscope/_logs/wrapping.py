"""Joins lines that a terminal broke at its width, in the middle of a word.

Lines broken at a space need no joining, as every format's rows match across line ends. A line
that starts with `prefix`, the pattern of loggers' prefixes, is never the rest of another.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

_NARROWEST = 40


def is_wrapped(text: str, prefix: str) -> bool:
    """Tell whether many lines end at one width, and the next ones start unlike other lines."""
    lines = text.split("\n")
    widths = Counter(map(len, lines))
    if _only_full_lines_go_on(lines, max(widths), prefix):
        return True
    for width in _widths(lines)[:1]:
        starts = _starts(lines, width)
        breaks = [
            pair for pair in pairwise(lines) if pair[1] and _may_be_broken(*pair, width, prefix)
        ]
        odd = sum(
            _start_pattern(line) not in starts and _start_pattern(line) != _start_pattern(last)
            for last, line in breaks
        )
        sharp = widths[width] > 1.5 * sum(widths[width - less] for less in range(1, 7))
        return sharp and odd >= max(3, 0.6 * len(breaks))
    return False


def _only_full_lines_go_on(lines: list[str], width: int, prefix: str) -> bool:
    """Under a logger, the lines that lack its prefix are the rests of those before them."""
    if width < _NARROWEST or not re.match(prefix, lines[0]):
        return False
    lasts = [last for last, line in pairwise(lines) if line and not re.match(prefix, line)]
    return sum(len(last) == width for last in lasts) > 0.9 * len(lasts)


def unwrap(text: str, prefix: str) -> Iterator[str]:
    """Yield the text with each full line joined to the next, in each way that may be right.

    A line may end at the very edge by chance, so one way leaves alone what starts as lines do.
    """
    lines = text.split("\n")
    widest = max(map(len, lines))
    for width in [widest] if _only_full_lines_go_on(lines, widest, prefix) else _widths(lines):
        yield _join_lines(lines, width, prefix, set())
        yield _join_lines(lines, width, prefix, _starts(lines, width))


def _widths(lines: list[str]) -> list[int]:
    """Return the greatest shared width and the commonest, as prose around a log is longer."""
    counts = Counter(len(line) for line in lines if len(line) >= _NARROWEST)
    if not counts:
        return []
    widest = max((width for width, count in counts.items() if count > 1), default=max(counts))
    commonest = max(counts, key=lambda width: (counts[width], width))
    longer = sum(count for width, count in counts.items() if width > commonest)
    likely = [commonest] if longer <= counts[commonest] / 4 else []
    return list(dict.fromkeys([*likely, widest, max(counts)]))


def _starts(lines: list[str], width: int) -> set[str]:
    looks = Counter(_start_pattern(line) for last, line in pairwise(lines) if len(last) != width)
    return {look for look, count in looks.items() if count >= max(2, looks.total() / 5)}


def _start_pattern(line: str) -> str:
    """Describe how the first words start: "12 conv_1 CONV" is "9aa"."""
    firsts = (word[0] for word in line[:200].split()[:3])
    return "".join("9" if char.isdigit() else "a" if char.isalpha() else char for char in firsts)


def _may_be_broken(last: str, line: str, width: int, prefix: str) -> bool:
    return len(last) == width and not re.match(prefix, line)


def _join_lines(lines: list[str], width: int, prefix: str, starts: set[str]) -> str:
    parts = [lines[0]]
    for last, line in pairwise(lines):
        broken = _may_be_broken(last, line, width, prefix) and _start_pattern(line) not in starts
        parts.append(line if broken else "\n" + line)
    return "".join(parts)
