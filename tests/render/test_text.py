import csv
import io
import re
from dataclasses import replace

import pytest
import torch
from rich.cells import cell_len
from torch import nn

import layerscope
from layerscope._base import units as units
from layerscope._records import Kernel, Run
from layerscope._render import render
from tests.models import products, with_unknown_operator
from tests.render import reports

HOSTILE = ["=cmd()", "a|b", "[bold]x", "\x1b[31mred", "<b>tag", "two\nlines"]


@pytest.fixture(scope="module")
def resnet():
    return layerscope.summary("torchvision:resnet18", (1, 3, 224, 224))


@pytest.fixture
def table(monkeypatch):
    def draw(report, columns=""):
        monkeypatch.setenv("COLUMNS", str(columns))
        return str(report)

    return draw


def csv_rows(report):
    return list(csv.DictReader(io.StringIO(render(report, "csv"))))


@pytest.mark.parametrize("columns", [70, 80, 100, 160])
def test_a_table_fits_and_keeps_whole_numbers(resnet, table, columns):
    text = table(resnet, columns)
    assert max(map(cell_len, text.splitlines())) <= columns
    assert re.search(r"^conv1 +Conv2d .*1x64x112x112 +9,408 +118,013,952", text, re.MULTILINE)
    assert "1,814,073,344" in text


def test_80_columns_keep_types_whole_and_shares(resnet, table):
    text = table(resnet, 80)
    assert "AdaptiveAvgPool2d" in text
    assert f"{118_013_952 / 1_814_073_344:.1%}" in text


def test_a_pipe_gets_every_column_and_full_paths(resnet, table):
    text = table(resnet)
    assert "layer2.0.downsample.0" in text
    assert "\x1b" not in text
    for title in ("Settings", "Input", "FLOPs", "Out size", "Read", "Written", "Live"):
        assert title in text.partition("\nLayer")[2].splitlines()[0]


def test_chinese_names_are_aligned(table):
    model = nn.Sequential()
    model.add_module("主干网络", nn.Linear(100, 10))
    model.add_module("head", nn.Linear(10, 100))
    lines = table(layerscope.summary(model, (1, 100)), 80).splitlines()
    header = next(line for line in lines if line.startswith("Layer"))
    rows = [line for line in lines if "Linear" in line]
    assert [cell_len(row[: row.index("Linear")]) for row in rows] == [header.index("Type")] * 2
    assert len({cell_len(row) for row in rows}) == 1


def test_a_long_name_wraps_and_loses_nothing(tmp_path, table):
    name = "_".join(f"part{number}" for number in range(30))
    lines = table(layerscope.summary(products(tmp_path / "m.onnx", [name, "b"])), 80).splitlines()
    assert max(map(cell_len, lines)) <= 80
    assert name in "".join(line.split()[0] for line in lines if "part" in line.partition("   ")[0])


def test_own_figures_add_up_to_the_totals(resnet):
    rows = csv_rows(resnet)
    assert sum(int(row["own_macs"]) for row in rows) == 1_814_073_344
    assert sum(int(row["own_params"]) for row in rows) == 11_689_512


@pytest.mark.parametrize("depth", [None, 0, 1, 2])
def test_a_ranking_holds_each_cost_once(depth):
    model = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    report = layerscope.summary(model, (1, 5, 16), sort="macs", depth=depth)
    macs = [int(row["macs"]) for row in csv_rows(report)]
    assert macs == sorted(macs, reverse=True)
    assert sum(macs) == 4 * 5 * 16 * 16 + 2 * 5 * 5 * 16 + 2 * 5 * 16 * 32
    params = sum(int(row["params"] or 0) for row in csv_rows(report))
    assert params == sum(parameter.numel() for parameter in model.parameters())


def test_depth_top_and_ops():
    def rows(**view):
        return csv_rows(layerscope.summary("torchvision:resnet18", (1, 3, 224, 224), **view))

    assert [row["path"] for row in rows(depth=1)][4:7] == ["maxpool", "layer1", "layer2"]
    assert [row["path"] for row in rows(top=1)] == ["conv1"]
    assert sum(row["op"] == "add_" for row in rows(ops=True)) == 8


def test_a_functional_operator_stands_under_its_layer(resnet, table):
    assert re.search(r"layer1\.0\.bn2 .*\n +\(add_\) .* 200,704 ", table(resnet))


def test_equal_blocks_fold_and_others_do_not(table):
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(32)]
    model = nn.Sequential(*blocks, nn.Linear(8, 3))
    folded = table(layerscope.summary(model, (1, 8)))
    assert "0 x32" in folded
    assert folded.count("Linear") == 2
    assert table(layerscope.summary(model, (1, 8), fold=False)).count("Linear") == 33


def test_uncounted_operators_make_lower_bounds(tmp_path, table):
    text = table(layerscope.summary(with_unknown_operator(tmp_path / "m.onnx")))
    assert "at least 4,096" in text
    assert "≥4,096" in text
    assert "acme.Mystery" in text


def test_names_stay_text(tmp_path, table):
    report = layerscope.summary(products(tmp_path / "m.onnx", HOSTILE), fold=False)
    text = table(report)
    assert "[bold]x" in text
    assert "\\x1b[31mred" in text
    assert "two\\nlines" in text
    assert "'=cmd()" in [row["path"] for row in csv_rows(report)]
    markdown = render(report, "markdown")
    rows = [line for line in markdown.splitlines() if line.startswith("|")]
    assert len({len(re.findall(r"(?<!\\)\|", row)) for row in rows}) == 1
    assert "<b>" not in markdown


def test_a_data_frame_holds_raw_figures(resnet):
    frame = resnet.to_dataframe().set_index("path")
    assert frame.loc["conv1", "macs"] == 64 * 112 * 112 * 7 * 7 * 3
    assert frame.loc["conv1", "bytes_read"] == 4 * (3 * 224 * 224 + 9408)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (units.count(1_814_073_344), "1.81G"),
        (units.count(999_600), "1.00M"),
        (units.size(512), "512 B"),
        (units.duration(3_542_149), "3.54 s"),
        (units.duration(99.96), "100 µs"),
        (units.duration(None), "?"),
        (units.percent(0.0001), "<0.1%"),
    ],
)
def test_figures_as_text(text, expected):
    assert text == expected


def test_an_advised_command_is_never_wrapped(table):
    report = layerscope.load(reports.RELEASED / "explain.json")
    command = "layerscope optimize " + "long/" * 20 + "model.onnx --replace mish=relu"
    report = replace(report, findings=(replace(report.findings[0], command=command),))
    assert command in table(report, 60)


def test_equal_blocks_fold_in_a_profile_and_show_their_mean_time(tmp_path, table):
    report = layerscope.summary(products(tmp_path / "m.onnx", ["fc0", "fc1", "fc2"]))
    kernels = tuple(
        Kernel(f"k{n}", "MatMul", "matmul", time, (f"fc{n}",), operators=(n,))
        for n, time in enumerate((10.0, 20.0, 60.0))
    )
    run = Run(report.models[0].name, "onnxruntime", kernels=kernels)
    assert re.search(r"^fc0 x3 .* 30 µs +33\.3%", table(replace(report, runs=(run,))), re.MULTILINE)
