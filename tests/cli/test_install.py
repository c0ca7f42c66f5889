"""The demo, as someone gets it who installs the base package and nothing else."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.models import products

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The programs' folder of a new environment that holds the project's wheel."""
    folder = tmp_path_factory.mktemp("install")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    run(sys.executable, "-m", "venv", folder / "venv")
    (wheel,) = folder.glob("*.whl")
    run(folder / "venv/bin/pip", "install", "--constraint", ROOT / "constraints.txt", wheel)
    return folder / "venv/bin"


def test_the_demo_runs_from_a_wheel(installed, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = run(installed / "layerscope", "demo", "--format", "json", cwd=tmp_path, env=environment)
    report = json.loads(done.stdout)
    assert "Mish" in report["findings"][0]["message"]
    assert all(check["passed"] for check in report["checks"])
    assert any("mish-sigmoid" in one["steps"] and one["passed"] for one in report["candidates"])
    assert report["runs"][report["candidates"][0]["run"]]["accuracy"]["samples"] == 100
    written = sorted(path.name for path in (tmp_path / "layerscope-demo").iterdir())
    assert written == ["report.html", "samples.npz", "yolo.onnx", "yolo.opt.onnx"]


def test_the_wheel_holds_every_source_file(installed):
    (package,) = installed.parent.glob("lib/*/site-packages/layerscope")

    def files(folder):
        paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
        return {path.relative_to(folder) for path in paths if path.is_file()}

    assert files(package) == files(ROOT / "src/layerscope")


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        (["summary", "torchvision:resnet18"], "torchvision"),
        (["summary", "hf:gpt2"], "hf"),
        (["summary", "net.py:Net"], "torch"),
        (["bench", "m.onnx", "--runtime", "openvino"], "openvino"),
    ],
)
def test_a_missing_extra_is_named_with_its_command(installed, tmp_path, arguments, extra):
    (tmp_path / "net.py").write_text("import torch")
    products(tmp_path / "m.onnx")
    with pytest.raises(subprocess.CalledProcessError) as raised:
        run(installed / "layerscope", *arguments, cwd=tmp_path)
    assert raised.value.returncode == 2
    assert f'pip install ".[{extra}]"' in raised.value.stderr
