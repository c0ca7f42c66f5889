"""Seeded damage to every sample: never a traceback or a hang, and no row lost in silence."""

import random
import re
import sys

import pytest

from layerscope import LayerscopeError
from layerscope._logs import parse_text
from layerscope._records.codec import encode
from tests.logs.forms import NAMES, sample

JUNK = [
    "",
    " ",
    "\n",
    "-",
    "9" * 5000,
    "nan",
    "1e999",
    "%",
    '"',
    "[",
    "]",
    "{",
    ",",
    "\0",
    "中",
    "²",
]


def attempt(text):
    try:
        return parse_text(text, "log")
    except LayerscopeError:
        return None


def mutated(text, rng):
    at = rng.randrange(len(text))
    end = at + rng.choice([0, 1, 1, 3, 40])
    return text[:at] + rng.choice([*JUNK, text[max(0, at - 90) : at]]) + text[end:]


def rows(runs):
    return sum(len(run.kernels) for run in runs)


def is_silent_loss(clean, runs):
    """Fewer rows than the clean log's, in a result that has rows and no warning."""
    return bool(runs) and 0 < rows(runs) < rows(clean) and not any(run.warnings for run in runs)


@pytest.mark.parametrize("name", NAMES)
def test_any_damage_gives_runs_or_a_refusal(name):
    rng = random.Random(name)
    for _ in range(25):
        text = sample(name)
        for _ in range(rng.randint(1, 6)):
            text = mutated(text, rng)
        for run in attempt(text) or ():
            assert all(one.time_us is None or 0 <= one.time_us < 1e120 for one in run.kernels)
            assert not run.partial or run.warnings
            encode(run)


@pytest.mark.parametrize("name", NAMES)
def test_a_damaged_row_is_read_or_warned_of(name):
    rng, text = random.Random(name), sample(name)
    clean = parse_text(text, "log")
    for _ in range(40):
        at = rng.randrange(len(text))
        damaged = text[:at] + rng.choice(["", "?", " ", "\n", "x"]) + text[at + 1 :]
        assert not is_silent_loss(clean, attempt(damaged)), damaged[max(0, at - 60) : at + 20]


# ncnn's layers have no total, count or numbering, and a trace is a bare list of events. Vela's
# rows for the CPU have no share in its total, and TFLite Micro's total has some overhead.
UNCHECKABLE = ("ncnn_layers", "onnxruntime_trace", "vela", "tflite_micro")
CHECKABLE = [name for name in NAMES if not name.startswith(UNCHECKABLE)]


@pytest.mark.parametrize("name", CHECKABLE)
def test_a_cut_log_is_partial(name):
    text = sample(name)
    clean = parse_text(text, "log")
    for end in random.Random(name).sample(range(len(text)), 30):
        runs = attempt(text[:end])
        if runs and 0 < rows(runs) < rows(clean):
            assert any(run.partial and run.warnings for run in runs), text[max(0, end - 80) : end]


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("rknn1_device.log", "add_6_2"),
        ("rknn1_simulator.log", " pooling.layer2 "),
        ("rknn2_table.log", "Erf:"),
        ("rknn2_table.csv", "InputOperator:"),
        ("rknn2_build.log", "Erf:"),
        ("rknn2_build.log", "InputOperator:"),
        ("executorch_frame.tsv", "Transpose (ND, X32) #1"),
        ("litert_profile.log", "[net/act/mul]"),
        ("mnn_profile.log", "pool_raster_0"),
        ("mnn_basic.log", "[Pooling]"),
        ("trtexec_name_last.log", "MaxPool"),
        ("trtexec_profile.json", "MaxPool"),
        ("openvino_counters.csv", "MaxPool"),
        ("paddle_lite.log", "globalavg"),
        ("executorch_table.log", "log1p"),
    ],
)
def test_a_deleted_row_makes_the_run_partial(name, row):
    text = "".join(line for line in sample(name).splitlines(keepends=True) if row not in line)
    run = parse_text(text, "log")[0]
    assert run.partial
    assert ["partial" in warning for warning in run.warnings] == [True]


LONG = [
    "1 ",
    "a ",
    "a",
    "1",
    " ",
    "\n",
    "[",
    "<a ",
    "(1,",
    "1.000 ",
    "> ",
    '{"name":',
    ",",
    "|",
    "=",
    "%",
]


@pytest.mark.parametrize("piece", LONG)
def test_a_long_line_inside_any_log_does_not_hang(piece):
    """Work that grew with the square of the length would take minutes here."""
    text = "".join(
        sample(name) for name in ("rknn1_device.log", "rknn2_table.log", "litert_profile.log")
    )
    text += "".join(
        sample(name) for name in ("trtexec_name_last.log", "openvino_pc.log", "paddle_lite.log")
    )
    text += sample("mnn_profile.log") + sample("ncnn_layers.log") + sample("executorch_table.log")
    runs = parse_text(text + piece * (60_000 // len(piece)), "log")
    assert len({run.runtime for run in runs}) == 9


def test_ten_times_the_rows_take_at_most_ten_times_the_calls():
    def calls(count):
        rows = "".join(f"{at:<6}conv_{at:05}_2 CONVOLUTION {at:<6}7\n" for at in range(count))
        text = f"Layer ID Name Operator Uid Time(us)\n{rows}Total Time(us): {7 * count}\n"
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            (run,) = parse_text(text, "log")
        finally:
            sys.setprofile(None)
        assert (len(run.kernels), run.warnings) == (count, ())
        return len(events)

    calls(10)  # compiles the patterns
    assert calls(2000) <= 10.1 * calls(200)


def test_a_repeated_row_is_warned_of():
    text = re.sub(r"(?m)^.*add_6_2.*\n", lambda row: row[0] * 2, sample("rknn1_device.log"))
    (run,) = parse_text(text, "log")
    assert not run.partial
    assert "10,300 µs, but the printed total is 10,000 µs" in run.warnings[0]
