"""Logs as people bring them give the clean log's result."""

import csv
import io
import json
import os
import re
import subprocess
import sys
import threading

import pytest

from layerscope import LayerscopeError
from layerscope._logs import FORMATS, parse_text, read_log, source
from tests.logs.forms import (
    FOR_ANY_LOG,
    FOR_PRINTED_LOGS,
    NAMES,
    SAMPLES,
    essence,
    is_sheet,
    sample,
)

SHEETS = [name for name in NAMES if is_sheet(name)]


def result(text):
    return essence(parse_text(text, "log"))


def without_spaces(value):
    return re.sub(r"\s", "", repr(value))


@pytest.mark.parametrize("name", NAMES)
def test_surroundings_prefixes_and_line_ends_change_nothing(name):
    clean = result(sample(name))
    assert [
        form for form, change in FOR_ANY_LOG.items() if result(change(sample(name))) != clean
    ] == []


@pytest.mark.parametrize("name", [name for name in NAMES if not is_sheet(name)])
def test_spacing_and_wrapping_change_no_figure(name):
    """Where a name with spaces was broken, it can't always be told whether a space stood there."""
    clean = without_spaces(result(sample(name)))
    changed = {form: change(sample(name)) for form, change in FOR_PRINTED_LOGS.items()}
    assert [form for form, text in changed.items() if without_spaces(result(text)) != clean] == []


@pytest.mark.parametrize(
    "name",
    [
        "rknn1_simulator.log",
        "rknn2_table.log",
        "ncnn_layers.log",
        "paddle_lite.log",
        "mnn_profile.log",
        "trtexec_name_last.log",
        "openvino_pc.log",
    ],
)
def test_a_log_that_markdown_ran_into_one_line(name):
    assert result(" ".join(sample(name).split())) == result(sample(name))


@pytest.mark.parametrize("name", ["rknn1_device.log", "rknn2_table.log"])
def test_a_table_that_was_returned_as_a_string(name):
    assert result(repr(sample(name))) == result(sample(name))
    assert result(json.dumps({"perf": sample(name)})) == result(sample(name))


@pytest.mark.parametrize("name", ["rknn1_simulator.log", "rknn2_table.log", "paddle_lite.log"])
@pytest.mark.parametrize(
    "row",
    [
        lambda cells: f"| {' | '.join(cells)} |\n",
        lambda cells: f"<tr><td>{'</td><td>'.join(cells)}</td></tr>",
    ],
)
def test_a_log_set_as_a_table(name, row):
    lines = [re.split(r"\s{2,}", line.strip()) for line in sample(name).splitlines()]
    assert result("".join(map(row, lines))) == result(sample(name))


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gbk"]
)
def test_encodings(tmp_path, encoding):
    for name in NAMES:
        text = sample(name) if is_sheet(name) else f"耗时如下：\n{sample(name)}"
        (tmp_path / "log").write_bytes(text.encode(encoding))
        assert essence(read_log(tmp_path / "log")) == result(sample(name)), name


def test_a_chinese_layer_name_survives_gbk(tmp_path):
    text = sample("rknn1_device.log").replace("mish_3_1", "激活_3_1")
    (tmp_path / "log").write_bytes(text.encode("gbk"))
    assert read_log(tmp_path / "log")[0].kernels[1].name == "激活_3_1"


def test_a_western_windows_log_keeps_its_micro_sign(tmp_path):
    text = sample("rknn1_device.log").replace("mish_3_1", "µs_3_1")
    (tmp_path / "log").write_bytes(text.encode("cp1252"))
    assert read_log(tmp_path / "log")[0].kernels[1].name == "µs_3_1"


def resaved(name, *, delimiter=",", quoting=csv.QUOTE_MINIMAL, cell=str, top=""):
    own = {"openvino_counters.csv": ";", "openvino_report.csv": ";", "executorch_frame.tsv": "\t"}
    rows = list(csv.reader(io.StringIO(sample(name)), delimiter=own.get(name, ",")))
    width, out = max(map(len, rows)), io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, quoting=quoting)
    writer.writerows(
        [cell(one.strip(" ")) for one in row] + [""] * (width - len(row)) for row in rows
    )
    return top + out.getvalue()


def decimal_comma(cell):
    return cell.replace(".", ",") if re.fullmatch(r"[\d.e-]+%?", cell) else cell


def general(cell):
    """What a spreadsheet makes of numbers and truth values."""
    if re.fullmatch(r"\d+\.\d*0", cell):
        return cell.rstrip("0").rstrip(".")
    return cell.upper() if cell in ("True", "False") else cell


@pytest.mark.parametrize("name", SHEETS)
@pytest.mark.parametrize(
    "how",
    [
        {},
        {"delimiter": ";"},
        {"delimiter": "\t"},
        {"quoting": csv.QUOTE_ALL},
        {"delimiter": ";", "cell": decimal_comma},
        {"cell": decimal_comma},
        {"cell": general},
        {"cell": lambda cell: f"{int(cell):,}" if cell.isdigit() else cell},
        {"delimiter": ";", "top": "sep=;\nMeasured on Monday;;\n;;\n"},
    ],
)
def test_a_sheet_saved_again(name, how):
    assert result(resaved(name, **how)) == result(sample(name))


def test_a_sheet_opened_as_one_column():
    text = "".join(f'"{line}"\r\n' for line in sample("openvino_counters.csv").splitlines())
    assert result(text) == result(sample("openvino_counters.csv"))


def test_a_comma_that_could_be_either_is_refused():
    text = "layerName;execStatus;layerType;execType;realTime (ms);cpuTime (ms)\n"
    with pytest.raises(LayerscopeError, match="'1,250' could mark decimals or thousands"):
        parse_text(text + "c;EXECUTED;Convolution;jit;1,250;1,250\n", "log")


def test_a_column_shows_what_its_own_comma_means():
    text = "layerName;execStatus;layerType;execType;realTime (ms);cpuTime (ms);proportion (%)\n"
    text += "c;EXECUTED;Convolution;jit;1,250;1,250;83.3%\np;EXECUTED;Pool;jit;0,250;0,250;16.7%\n"
    assert parse_text(text, "log")[0].kernel_sum_us == 1500


def test_standard_input_and_no_slow_import():
    code = (
        "import sys; from layerscope._logs import read_log; (run,) = read_log('-'); "
        "print(run.model, run.kernel_sum_us, {'numpy', 'onnx', 'torch'} & set(sys.modules))"
    )
    data = sample("rknn1_device.log").encode("utf-16")
    done = subprocess.run([sys.executable, "-c", code], input=data, capture_output=True, check=True)
    assert done.stdout.decode().strip() == "standard input 10000.0 set()"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(
        target=(tmp_path / "pipe").write_text, args=[sample("mnn_profile.log")]
    )
    writer.start()
    assert read_log(tmp_path / "pipe")[0].kernel_sum_us == 5000
    writer.join()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b" \r\n\r\n", "is empty"),
        (b"Epoch 1: loss 0.25, 12.5ms a step\nTotal time: 3 s\n", "is not a timing log"),
        (b'[{"name": "a"}]', "is not a timing log"),
        (b"[" * 100_000, "is not a timing log"),
        (bytes(range(256)) * 8, "is binary data"),
        (bytes(4096), "is binary data"),
        (b"\x1f\x8b\x08\x00abc", "compressed with gzip"),
        (b"PK\x03\x04abc", "save the sheet as CSV"),
        (b"Layer ID Name Operator Uid Time(us)\n", "looks like a log of RKNN 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause_and_list_the_formats(tmp_path, data, cause):
    (tmp_path / "log").write_bytes(data)
    with pytest.raises(LayerscopeError, match=cause) as refusal:
        read_log(tmp_path / "log")
    assert all(title in str(refusal.value) for title in FORMATS)
    assert refusal.value.exit_status == 2


def test_too_large_a_log_is_refused(tmp_path, monkeypatch):
    with (tmp_path / "log").open("wb") as file:
        file.truncate(source.MAX_BYTES + 1)
    with pytest.raises(LayerscopeError, match=r"over the limit of 100 MB.*RKNN 1"):
        read_log(tmp_path / "log")
    monkeypatch.setattr(source, "MAX_BYTES", 10)
    monkeypatch.setattr(sys, "stdin", io.StringIO("x" * 11))
    with pytest.raises(LayerscopeError, match="on standard input is over the limit"):
        read_log("-")


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(LayerscopeError, match="does not exist"):
        read_log(tmp_path / "absent.log")
    with pytest.raises(LayerscopeError, match="is a folder"):
        read_log(SAMPLES)


@pytest.mark.parametrize("name", NAMES)
def test_a_huge_log_is_told_from_other_text_by_a_clue(name):
    (reader,) = [one for one in FORMATS.values() if name.startswith(one.__name__.split(".")[-1])]
    assert any(clue in sample(name) for clue in reader.CLUES)


def test_a_log_at_the_end_of_much_other_text():
    chatter = "compiling a source file, with no word of any model\n" * 10_000
    assert result(chatter + sample("mnn_profile.log")) == result(sample("mnn_profile.log"))
    with pytest.raises(LayerscopeError, match="is not a timing log"):
        parse_text(chatter * 20, "log")
