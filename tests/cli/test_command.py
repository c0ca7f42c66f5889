import csv
import json
import os
import pty
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.models import endless, products, with_unknown_operator

COMMAND = [sys.executable, "-m", "layerscope"]
FRAMEWORKS = {"torch", "onnx", "onnxruntime", "onnx_ir", "paddle", "numpy"}
NET = """
import torch
from .sizes import WIDTH

print("chatter on import")

class Net(torch.nn.Linear):
    def __init__(self, outputs=2, label="x"):
        super().__init__(WIDTH, outputs, bias=label == "with bias")

def with_call():
    return Net(), (torch.zeros(3, WIDTH),), {}
"""


@pytest.fixture
def model(tmp_path):
    return products(tmp_path / "m.onnx")


def imported(cli, *arguments):
    done = cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}


def on_terminal(*arguments, **env):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "80", **env}
    with subprocess.Popen([*COMMAND, *arguments], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        chunks = []
        with open(ours, "rb", buffering=0) as screen:
            try:
                while chunk := screen.read(65536):
                    chunks.append(chunk)
            except OSError:  # how Linux says that the other end has closed
                pass
    return b"".join(chunks).decode()


def test_help_and_show_import_no_framework(cli, model, tmp_path):
    cli("summary", model, "--save", tmp_path / "r.json")
    assert not imported(cli, "--help") & FRAMEWORKS
    assert not imported(cli, "show", tmp_path / "r.json") & FRAMEWORKS


def test_show_repeats_the_table_and_takes_another_view(cli, model, tmp_path):
    first = cli("summary", model, "--save", tmp_path / "r.json", "--save", tmp_path / "r.md")
    assert cli("show", tmp_path / "r.json").stdout == first.stdout
    assert cli("show", tmp_path / "r.json", "--format", "markdown").stdout == (
        (tmp_path / "r.md").read_text(encoding="utf-8")
    )
    assert "second" not in cli("show", tmp_path / "r.json", "--top", 1).stdout


def test_code_is_built_with_its_arguments_and_cannot_spoil_the_json(cli, tmp_path):
    package = tmp_path / "my_nets"
    package.mkdir()
    for name, text in {"__init__": "", "sizes": "WIDTH = 7", "net": NET}.items():
        (package / f"{name}.py").write_text(text)

    def totals(*arguments):
        done = cli("summary", *arguments, "--format", "json", cwd=tmp_path)
        found = json.loads(done.stdout)["models"][0]["totals"]
        return found["params"], found["macs"]

    options = ["-i", "1x7", "--arg", "outputs=5", "--arg", "label=with bias"]
    assert totals("my_nets/net.py:Net", *options) == (7 * 5 + 5, 7 * 5)
    assert totals("my_nets.net:with_call") == (7 * 2, 3 * 7 * 2)


def test_exit_status_1_is_a_failed_check(cli, model, tmp_path):
    odd = with_unknown_operator(tmp_path / "odd.onnx")
    lenient = cli("summary", odd, "--format", "csv")
    assert lenient.returncode == 0
    assert "lower bounds" in lenient.stderr
    assert cli("summary", odd, "--strict").returncode == 1
    assert cli("summary", model, "--strict", "--budget", "macs=9K").returncode == 0
    assert cli("summary", model, "--budget", "macs=8K").returncode == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["summary", "gone.onnx"], "does not exist"),
        (["summary", "resnet18"], "torchvision:resnet18"),
        (["summary", "empty.onnx"], "is empty"),
        (["summary", "cut.onnx"], "truncated"),
        (["summary", "photo.png"], "not a model"),
        (["summary", "weights.safetensors"], "--checkpoint"),
        (["summary", "."], "config.json"),
        (["summary", "r.json"], "layerscope show"),
        (["optimize", "m.onnx", "-i", "1x65", "-o", "o.onnx"], "1x65"),
        (["summary", "net.py"], "net.py:Name"),
        (["summary", "net.py:Missing"], "It defines: build"),
        (["summary", "net.py:build"], "--arg"),
        (["summary", "no_such_package.net:build"], "no module named no_such_package"),
        (["summary", "m.onnx", "-i", "1x65"], "1x65"),
        (["summary", "m.onnx", "--pretrained"], "Leave it out"),
        (["summary", "m.onnx", "--sort", "time"], "profile"),
        (["summary", "m.onnx", "--save", "r.pdf"], ".html"),
        (["summary", "m.onnx", "--save", "no/r.json"], "create the folder"),
        (["bench", "m.onnx", "--runtime", "torch"], "--runtime onnxruntime"),
        (["bench", "m.onnx", "--threads", "0"], "--threads"),
        (["bench", "m.onnx", "--device", "tpu"], "ssh:HOST"),
        (["bench", "gone.onnx"], "does not exist"),
        (["profile", "m.onnx", "--runtime", "tvm"], "onnxruntime"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_input_is_one_line_and_status_2(cli, model, tmp_path, arguments, words):
    files = {
        "empty.onnx": b"",
        "r.json": b'{"schema": 1}',
        "cut.onnx": model.read_bytes()[:5000],
        "photo.png": b"\x89PNG\r\n\x1a\n" + bytes(99),
        "weights.safetensors": (12).to_bytes(8, "little") + b'{"w": {}}   ',
        "net.py": b"def build(width): ...",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    done = cli(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert words in done.stderr


@pytest.mark.parametrize(
    ("command", "read", "saved"),
    [
        ("summary", "model.json", "./model.json"),
        ("profile", "model", "model.json"),
        ("bench", ".", "config.json"),
        ("explain", "trace.json", "trace.json"),
    ],
)
def test_a_report_is_not_saved_over_an_input(cli, tmp_path, command, read, saved):
    (tmp_path / saved).write_text("[1]")
    (tmp_path / "model.pdiparams").touch()
    done = cli(command, read, "--save", saved, cwd=tmp_path)
    assert (done.returncode, (tmp_path / saved).read_text()) == (2, "[1]")
    assert "would be overwritten" in done.stderr


def test_a_report_named_after_its_model_can_be_saved_again(cli, model, tmp_path):
    (tmp_path / "m.onnx.json").write_text("old")
    assert cli("summary", model, "--save", tmp_path / "m.onnx.json").returncode == 0
    assert json.loads((tmp_path / "m.onnx.json").read_bytes())["schema"] == 1


def test_repeated_limits_all_hold(cli, model, tmp_path):
    assert cli("summary", model, "--budget", "params=1", "--budget", "macs=1G").returncode == 1
    for name, width in (("a", 8), ("b", 16)):
        cli(
            "summary",
            products(tmp_path / "w.onnx", width=width),
            "--save",
            tmp_path / f"{name}.json",
        )
    limits = ["--max-regression", "macs=1%", "--max-regression", "params=900%"]
    assert cli("compare", "a.json", "b.json", *limits, cwd=tmp_path).returncode == 1


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_full_standard_output_is_named(model):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, "summary", model], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr.count(b"\n")) == (2, 1)
    assert b"standard output: No space left" in done.stderr


def test_weights_are_the_csv_where_they_were_asked_for(cli, model):
    rows = list(
        csv.DictReader(cli("summary", model, "--weights", "--format", "csv").stdout.splitlines())
    )
    assert [(row["shape"], row["bytes"]) for row in rows] == [("64x64", str(4 * 64 * 64))] * 2


def test_debug_shows_the_traceback(cli):
    assert "Traceback" in cli("summary", "gone.onnx", "--debug").stderr


def test_a_terminal_gets_progress_and_colour_unless_refused(model):
    coloured = on_terminal("profile", str(model), "--runs", "50")
    assert "\x1b[1mTotals" in coloured
    assert any(step in coloured for step in ("Loading", "Warming up", "Timing"))
    assert "\x1b" not in on_terminal("summary", str(model), NO_COLOR="1").partition("m.onnx at")[2]


def test_a_closed_pipe_ends_quietly(tmp_path):
    path = products(tmp_path / "m.onnx", [f"n{number}" for number in range(3000)], width=2)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "summary", path, "--no-fold"], **pipes) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_quietly_and_leaves_nothing(tmp_path, number):
    scratch = tmp_path / "tmp"
    scratch.mkdir()
    process = subprocess.Popen(
        [*COMMAND, "bench", endless(tmp_path / "m.onnx")],
        stderr=subprocess.PIPE,
        env={**os.environ, "TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while not (children := psutil.Process(process.pid).children()):
        assert process.poll() is None
        time.sleep(0.05)
    time.sleep(0.5)
    process.send_signal(number)
    assert (process.communicate()[1].strip(), process.returncode) == (b"", 130)
    assert not any(child.is_running() for child in children)
    assert list(scratch.glob("layerscope*")) + list(scratch.glob("tmp*")) == []


NATIVE = """
import ctypes, time, onnx
def prints():
    ctypes.CDLL(None).printf(b"loaded")
    return onnx.load("m.onnx")
def crashes(): ctypes.string_at(0)
def hangs(): time.sleep(999)
"""


def test_what_a_c_library_prints_stays_out_of_the_json(cli, tmp_path):
    products(tmp_path / "m.onnx")
    (tmp_path / "net.py").write_text(NATIVE)
    done = cli("summary", "net.py:prints", "--format", "json", cwd=tmp_path)
    assert json.loads(done.stdout)["command"] == "summary" and "loaded" in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("bench net.py:crashes", "SIGSEGV"),
        ("profile net.py:hangs --timeout 0.5", "Timed out"),
        ("compare net.py:crashes net.py:crashes", "SIGSEGV"),
        ("optimize net.py:crashes -o out.onnx", "SIGSEGV"),
    ],
)
def test_one_model_that_crashes_or_hangs_gets_a_message(cli, tmp_path, words, message):
    (tmp_path / "net.py").write_text(NATIVE)
    done = cli(*words.split(), cwd=tmp_path)
    assert done.returncode == 3 and message in " ".join((done.stdout + done.stderr).split())
