"""Generating on a board, with the model's files uploaded to it."""

import os
import sys

import pytest

import layerscope
from layerscope import _readers
from layerscope._convert.generative import export_generative
from layerscope._request import Source
from tests.devices.parts import need, run_folders

pytestmark = pytest.mark.rig
QUICK = {"device": "ssh:board", "prompt": 4, "generate": 3, "runs": 2, "warmup": 0, "threads": 1}


@pytest.fixture(scope="module")
def t5():
    from tests import generators

    return generators.t5()


def test_a_module_is_built_by_the_boards_own_transformers(t5, home):
    (run,) = layerscope.bench(t5, python=sys.executable, **QUICK).runs
    assert run.error is None and len(run.generation.samples_us["decode"]) == 2 * 2
    assert not run_folders(home)


def test_an_encoder_and_its_decoder_run_on_python_3_8(t5, home, tmp_path):
    python = os.environ.get("BOARD_PYTHON")
    need(python, "BOARD_PYTHON names no Python 3.8 with numpy and onnxruntime")
    path = export_generative(_readers.load(Source(t5), run=True), tmp_path).decoder
    report = layerscope.profile(path, python=python, **QUICK)
    assert [run.error for run in report.runs] == [None] * 3
    assert report.runs[2].environment["python"].startswith("3.8.") and report.runs[2].kernels
