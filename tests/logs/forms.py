"""The sample logs, and the forms in which people bring them.

The OpenVINO, ExecuTorch Inspector, ONNX Runtime trace, torch.profiler and Vela samples are the
real tools' output for tiny models. The others are written in each tool's layout.
"""

import html
import json
import re
import textwrap
from pathlib import Path

SAMPLES = Path(__file__).parent / "samples"
NAMES = sorted(path.name for path in SAMPLES.iterdir())


def sample(name):
    return (SAMPLES / name).read_text(encoding="utf-8")


def is_sheet(name):
    return name.endswith((".csv", ".tsv"))


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


def prefixed(prefix):
    return each_line(lambda line: prefix + line)


def cut_at(width):
    """As a terminal wraps: in the middle of a word."""
    return each_line(lambda line: "\n".join(re.findall(f".{{1,{width}}}", line)))


def filled(width):
    """As a mail program wraps: at a space."""
    options = {"break_long_words": False, "break_on_hyphens": False}
    return each_line(lambda line: textwrap.fill(line, width, **options))


def forum_page(text):
    body = html.escape(text).replace("  ", "&nbsp; ").replace("\n", "<br />\r\n")
    return (
        '<html><body><div class="post"><p>模型很慢, 1 次推理要 3 秒, 正常吗?</p>'
        f'<div class="code">{body}</div><p>Reply 2 of 14, 2021-03-04</p></div></body></html>'
    )


def numbered_list(text):
    items = "".join(f"<li>{html.escape(line)}</li>" for line in text.splitlines())
    return f'<div class="blockcode"><ol>{items}</ol></div>'


FOR_ANY_LOG = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "adb's line ends": lambda text: text.replace("\n", "\r\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last line end": str.rstrip,
    "double spaced": lambda text: text.replace("\n", "\n\n"),
    "markdown": lambda text: f"# Slow model\n\nI ran it 3 times:\n\n```text\n{text}\n```\n\nWhy?\n",
    "bbcode": lambda text: f"Is this normal?\n[code]{text}[/code]\nThanks",
    "forum page": forum_page,
    "forum list": numbered_list,
    "quoted": prefixed("> "),
    "indented": prefixed("    "),
    "colours": each_line(lambda line: f"\x1b[1;32m{line}\x1b[0m"),
    "colours as text": each_line(lambda line: f"^[[32m{line}^[[0m"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "logcat": prefixed("03-04 10:20:30.456  1234  1250 I bench   : "),
    "logcat brief": prefixed("I/bench   ( 1234): "),
    "logcat time": prefixed("03-04 10:20:30.456 D/bench( 1234): "),
    "android studio": prefixed("2025-03-04 10:20:30.456  1234-1250  bench  com.example.app  I  "),
    "iso time": prefixed("2025-03-04T10:20:30.4567890Z "),
    "bracketed time": prefixed("[2025-03-04 10:20:30.456] "),
    "python logging": prefixed("2025-03-04 10:20:30,456 - bench - INFO - "),
    "root logger": prefixed("INFO:root:"),
    "uptime": prefixed("[  123.456789] "),
    "syslog": prefixed("Mar  4 10:20:30 board bench[77]: "),
    "journal": prefixed("2025-03-04T10:20:30+0100 board bench[77]: "),
    "epoch": prefixed("1741083630.456 "),
    "twelve hours": prefixed("3/4/2025 10:20:30 AM "),
    "loguru": prefixed("2025-03-04 10:20:30.456 | INFO     | __main__:run:12 - "),
    "comment": prefixed("# "),
    "numbered": lambda text: "".join(
        f"{number:6}\t{line}" for number, line in enumerate(text.splitlines(True), 1)
    ),
    "notebook": lambda text: json.dumps(
        {"outputs": [{"output_type": "stream", "text": text.splitlines(True)}]}, indent=1
    ),
    "container": prefixed("bench-1  | "),
    "unknown tag": prefixed("[worker 3] "),
}
FOR_PRINTED_LOGS = {
    "collapsed": each_line(lambda line: " ".join(line.split())),
    "tabs": lambda text: re.sub(" {2,}", "\t", text),
    "markdown escapes": lambda text: text.replace("_", r"\_"),
    "filled to 72": filled(72),
    "filled to 100": filled(100),
    "cut at 80": cut_at(80),
    "cut at 120": cut_at(120),
    "logcat cut at 80": lambda text: cut_at(80)(FOR_ANY_LOG["logcat"](text)),
    "logcat cut at 100": lambda text: cut_at(100)(FOR_ANY_LOG["logcat"](text)),
}


def essence(runs):
    """What no form may change."""
    return [
        (
            (run.runtime, run.model, run.reported_total_us, run.latency_us, run.samples_us),
            [(one.name, one.op, one.kind, one.time_us, one.cycles) for one in run.kernels],
            (run.op_totals, run.partial, run.warnings),
        )
        for run in runs
    ]
