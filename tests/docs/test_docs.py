"""Every command in the manual is parsed, and those that need only the sample files are run."""

import ast
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer

import layerscope
from layerscope._analysis.cost import ACTIVATION_FLOPS
from layerscope._cli.main import build_app
from tests.models import products

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("README*.md")), *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(build_app()).commands
NEEDS_MORE = re.compile(
    r"--(device|provider|preprocess|python|runner|scheduler|checkpoint|model|fix-shapes)\b|hf:|paddle|executorch|ncnn"
    r"|^(doctor|build-runner|demo)|^(bench|compare|optimize).*torchvision:|\s-$"
)
SAMPLES = {"model.onnx", "model.opt.onnx", "net.py", "perf.log", "samples.npy", "report.json"}
NET = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, classes=10):
        super().__init__(nn.LazyConv2d(4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.append(nn.Linear(4, classes))
"""
LOG = """
Layer ID    Name             Operator       Uid    Time(us)
1           convolution_1    CONVOLUTION    1      900
2           mish_2           unknown        2      600
Total Time(us): 1500
"""


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^ *```(?:{language})\n(.*?)^ *```", text_of(page), re.M | re.S)


def commands(page):
    fenced = "\n".join(blocks(page, "console|sh")).replace("\\\n", " ")
    lines = re.findall(r"^(?:\$ |\w+=\S+ |.*\| )?layerscope (.*)", fenced, re.M)
    lines += re.findall(r"\| `layerscope ([^`]+)` \|", text_of(page)) * page.name.startswith(
        "README"
    )
    return [shlex.split(line, comments=True) for line in lines]


def is_runnable(words):
    read = [
        w for before, w in zip(["", *words], words, strict=False) if before not in ("-o", "--save")
    ]
    files = {match[0] for word in read if (match := re.match(r"[\w./-]+\.[a-z]\w+", word))}
    return files <= SAMPLES and not NEEDS_MORE.search(" ".join(words))


def is_self_contained(code):
    """It imports layerscope itself, and has no placeholder for the reader's own model."""
    names = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)]
    defined = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return "import layerscope" in code and not {n.id for n in names} & ({"model", "net"} - defined)


RUNNABLE = list(dict.fromkeys(shlex.join(w) for p in PAGES for w in commands(p) if is_runnable(w)))
PROGRAMS = [
    pytest.param(code, id=f"{page.stem}-{place}")
    for page in PAGES
    for place, code in enumerate(blocks(page, "python"))
    if is_self_contained(code)
]


@pytest.fixture
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    products(Path("model.onnx"))
    for copy in ("model.opt.onnx", "models/a.onnx"):
        shutil.copy("model.onnx", copy)
    Path("net.py").write_text(NET)
    Path("perf.log").write_text(LOG)
    np.save("samples.npy", np.random.default_rng(0).standard_normal((8, 64), np.float32))
    layerscope.explain("perf.log").save("report.json")


def exit_status(words):
    with pytest.raises(SystemExit) as ended:
        build_app()(words)
    return ended.value.code


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_parse_and_links_lead_somewhere(page):
    for name, *arguments in commands(page):
        assert COMMANDS[name].make_context(name, arguments).params
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", text_of(linked), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_readme_lists_every_page():
    for readme in ROOT.glob("README*.md"):
        assert [
            p.name for p in ROOT.glob("docs/*.md") if f"docs/{p.name}" not in text_of(readme)
        ] == []


@pytest.mark.parametrize("line", RUNNABLE)
def test_a_command_runs(line, samples):
    words = shlex.split(line)
    flags = {flag for parameter in COMMANDS[words[0]].params for flag in parameter.opts}
    brief = ["--runs", "4", "--warmup", "1"] if "--runs" in flags else []
    assert exit_status(words + brief * (words[0] != "sweep" or words[1] == "bench")) == 0


@pytest.mark.parametrize("code", PROGRAMS)
def test_a_program_runs(code, samples):
    exec(code, {"__name__": "example"})


def test_most_examples_are_run():
    assert len(RUNNABLE) >= 20
    assert len(PROGRAMS) >= 8


@pytest.mark.parametrize("readme", ["README.md", "README.zh-CN.md"])
def test_the_readme_shows_real_output(readme, capfd, monkeypatch):
    line, _, shown = blocks(ROOT / readme, "console")[0].partition("\n")
    monkeypatch.setenv("COLUMNS", "84")
    assert exit_status(shlex.split(line)[2:]) == 0
    assert capfd.readouterr().out == shown


def test_the_table_of_activation_flops_is_the_one_in_use():
    rows = re.findall(
        r"^\| (`.*`) \| (\d) for each output", text_of(ROOT / "docs/numbers.md"), re.M
    )
    assert {
        n.strip("`"): int(f) for names, f in rows for n in names.split(", ")
    } == ACTIVATION_FLOPS
