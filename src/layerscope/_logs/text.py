"""Removes what terminals, loggers, forums and editors add to a log, for all formats."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from layerscope._logs.wrapping import is_wrapped, unwrap

_COLOURS = (
    r"\x1b\][^\x07\x1b\n]{0,200}(?:\x07|\x1b\\)|\x1b\[[\d;?]{0,30}[A-Za-z]|\x1b\(B"
    r"|(?:\^\[|\\033|\\e|\\x1b|\\u001b|[␛←\ufffd])?\[\d{1,2}(?:;\d{1,3}){0,5}m"
)
_INVISIBLE = r"[\x00-\x08\x0e-\x1f\x7f\xad\u200b-\u200f\u2060\ufeff]"
_SPACES = r"[\xa0\u2000-\u200a\u202f\u3000]"
_LOOKALIKES = {"“": '"', "”": '"', "…": "..."}
_ESCAPES = {"n": "\n", "r": "", "t": "\t", "\\": "\\"}
_FULL_WIDTH = r"[\uff01-\uff5e]"

_ATTRIBUTES = r"(?:\s[^<>]{0,1000})?/?>"
_MARKUP = {
    rf"(?i)</t[dh]>\s{{0,200}}<t[dh]{_ATTRIBUTES}": " | ",
    rf"(?i)<t[dh]{_ATTRIBUTES}": "| ",
    r"(?i)</t[dh]>": " |",
    rf"(?i)(?:<br{_ATTRIBUTES}|</(?:p|div|li|tr|pre|h\d|blockquote)>)\n?": "\n",
    rf"(?i)<(?:p|div|li|tr|pre|blockquote){_ATTRIBUTES}(?!\n)": "",
    r"(?i)</?(?:a|b|i|u|p|em|strong|span|font|code|pre|tt|div|ol|ul|li|tr|table|tbody|thead|body"
    rf"|html|details|summary|blockquote){_ATTRIBUTES}": "",
}
_FENCES = (
    r"```+(?:[\w+-]{1,20}$)?|^ {0,3}~~~+\w*$|\[/?(?:code|quote|CODE|QUOTE)(?:=[^\]\n]{0,80})?\]"
)

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,:]\d{1,9})?"
_DATE = r"(?:\d{4}[-/]\d\d[-/]\d\d|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d[-/]\d\d)"
_LEVEL = r"(?:INFO|DEBUG|VERBOSE|WARN|WARNING|ERROR|Info|info|debug)"
_PREFIXES = (
    r">(?= |>|$)",  # a quotation
    rf"(?:{_DATE} {_CLOCK}|\d+\.\d{{3,9}}) +\d+ +\d+ +[VDIWEF] [^:\n]{{1,60}}:",  # logcat
    rf"{_DATE} {_CLOCK} +\d+-\d+ +\S+ +\S+ +[VDIWEF] ",  # Android Studio
    r"(?:\d+-\d+/\S{1,100} )?[VDIWEF]/[\w. -]{1,40}(?:\( *\d+\))?:",  # logcat's brief form
    rf"[DIWEF]\d{{0,8}} {_CLOCK} [^\]\n]{{1,120}}\]",  # glog and ExecuTorch
    rf"[A-Z][a-z]{{2}} +\d\d? {_CLOCK}(?: \S{{1,60}} \S{{1,60}}:)?",  # syslog
    rf"(?:{_DATE}[T _-])?{_CLOCK}(?:Z|[+-]\d\d:?\d\d| [AP]M)?(?::| -| \|(?= {_LEVEL})|(?=\s))",
    r"\[[^\]\n]{0,40}?\d: ?\d\d?: ?\d[^\]\n]{0,160}\]:?",  # a clock in brackets
    r"\[ {0,8}\d{1,10}\.\d{3,9}\](?![,;\t])",  # seconds since the start
    r"\d{10}\.\d{3,9}:?(?= )",  # and since 1970
    rf"\[ ?(?:[VDIWE]|TRT|{_LEVEL}) {{0,4}}\]:?",
    rf"(?:[\w.]{{1,40}} - )?{_LEVEL}(?::[\w.]{{1,40}}:|:| -| {{0,8}}\||(?= ))",
    r"\[[\w.-]{1,60}\.(?:h|cc|cpp):\d{1,6}\]",  # a place in the source
    r"[DIWE] RKNN(?:API)?:",
)
_PREFIX = rf"(?m)^(?: {{0,8}}(?:{'|'.join(_PREFIXES)}) ?){{1,8}}"
_TAG = (
    r"""\[[^\]\n"{]{1,80}\]:? |(?:\S{1,60} (?=\S{1,60}\]: ))?[^\s"{,]{1,60}[:>] """
    r"|\w[\w.:<>-]{0,80} {1,40}[|:-] |(?:#|//|\+) "
)
_RUN_ON = r" (?:\[[\d/]{10}-[\d:]{8}\] \[[VIWE]\]|\[ INFO \])"
"""The prefixes of trtexec and OpenVINO, which show where line ends were lost."""


class Log:
    """A cleaned log. `raw` keeps its spacing, for CSV and JSON."""

    def __init__(self, raw: str, name: str) -> None:
        self.raw = raw
        self.name = name

    @cached_property
    def text(self) -> str:
        return collapse(self.raw)


def clean_text(text: str) -> str:
    """Remove colours, unusual characters and markup, but keep the lines as they are."""
    text = _unescape(_extract_notebook_output(text))
    return _without_line_numbers(_without_markup(_plain_characters(text)))


def seems_wrapped(*texts: str) -> bool:
    return any(is_wrapped(text, _PREFIX) for text in set(texts))


def unwrap_candidates(text: str) -> Iterator[str]:
    """Yield each way to join the wrapped lines of cleaned text, without prefixes."""
    yield from map(strip_prefixes, unwrap(text, _PREFIX))  # a terminal wraps prefixes too
    if (bare := strip_prefixes(text)) != text:
        yield from unwrap(bare, _PREFIX)  # a logger puts prefixes on lines that were wrapped


def collapse(text: str) -> str:
    """Leave one space or line end between words, with no blank lines and no bars between cells."""
    lines = (" ".join(_without_bars(line).split()) for line in text.split("\n"))
    text = "\n".join(filter(None, lines))
    # ncnn's bar after a time is the mark of its rows.
    return (
        re.sub(r"(?<![mu]s)(?: \|(?!\S)|(?<=\n)(?<![mu]s\n)\|\s)", "", text)
        if "|" in text
        else text
    )


def _without_bars(line: str) -> str:
    if line.lstrip().startswith("|") and line.rstrip().endswith("|") and line.count("|") > 2:
        return line.replace("|", " ")
    return line.replace("│", " ")


def _extract_notebook_output(text: str) -> str:
    """Jupyter keeps what a cell printed as a list of JSON strings, one for each line."""
    if '"output_type"' not in text:
        return text
    import json

    lines = re.findall(r'(?m)^ *("(?:[^"\\\n]|\\["\\/bfnrt]|\\u[\da-fA-F]{4})*+"),?\r?$', text)
    return "\n".join(json.loads(line, strict=False).removesuffix("\n") for line in lines) or text


def _unescape(text: str) -> str:
    """RKNN's calls return their table as a string, which is then shown by repr() or in JSON."""
    if "\\n" not in text or not re.search(r"(?:---|===|\(us\)) {0,80}\\n", text):
        return text
    return re.sub(r"\\([nrt\\])", lambda escape: _ESCAPES[escape[1]], text)


def _without_line_numbers(text: str) -> str:
    """Remove the numbers of `cat -n` or `grep -n`. Unlike a table's, they are on every line."""
    if not text.lstrip()[:1].isdigit():
        return text
    lines = [re.fullmatch(r" *\d{1,9}(?:[:\t ]|$)(.*)", line) for line in text.strip().split("\n")]
    rests = [line[1] for line in lines if line]
    numbered = text.startswith("     1\t") or not all(re.search(r"\d", rest) for rest in rests)
    return "\n".join(rests) if numbered and len(rests) == len(lines) else text


def _plain_characters(text: str) -> str:
    text = re.sub(r"\r{1,3}\n?|[\x85\u2028\u2029]", "\n", text)
    text = re.sub(_INVISIBLE, "", re.sub(_COLOURS, "", text))
    if not text.isascii():
        text = re.sub(_SPACES, " ", text)
        text = re.sub(_FULL_WIDTH, lambda wide: chr(ord(wide[0]) - 0xFEE0), text)
        for typeset, typed in _LOOKALIKES.items():
            text = text.replace(typeset, typed)
    return text


def _without_markup(text: str) -> str:
    if "</" in text or "<br" in text or "<BR" in text:
        for tag, replacement in _MARKUP.items():
            text = re.sub(tag, replacement, text)
    if re.search(r"&(?:nbsp|amp|lt|gt|quot|#\w{2,6});", text):
        import html  # its table of entities is slow to load

        text = re.sub(r"&#?\w{2,8};", lambda entity: html.unescape(entity[0]), text)
        text = _plain_characters(text)
    return re.sub(r"\\([_*\[\]|])", r"\1", re.sub(f"(?m){_FENCES}", "", text))


def strip_prefixes(text: str) -> str:
    text = re.sub(_PREFIX, "", text)
    for _ in range(3):
        if not (tag := _common_tag(text)):
            break
        text = re.sub(_PREFIX, "", re.sub(f"(?m)^{tag}", "", text))
    return re.sub(_RUN_ON, "\n", text) if " [" in text else text


def _common_tag(text: str) -> str | None:
    """Return a pattern for an unknown prefix that most lines have, such as "[worker 3] "."""
    lines = [line for line in text[:1_000_000].split("\n") if line.strip()]
    tags = Counter(re.sub(r"\d+", "0", tag[0]) for line in lines if (tag := re.match(_TAG, line)))
    for common, count in tags.most_common(1):
        if count >= 2 and count > 0.6 * len(lines):
            return re.escape(common.rstrip()).replace("0", r"\d{1,20}") + " ?"
    return None
