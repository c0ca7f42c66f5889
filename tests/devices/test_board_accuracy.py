"""Accuracy is measured on the device that is timed."""

import os

import pytest

import layerscope
from tests.devices.parts import need
from tests.request.data.parts import colour_classifier, colour_folder


@pytest.mark.rig
def test_a_board_gives_the_accuracy_of_this_machine(home, tmp_path):
    python = os.environ.get("BOARD_PYTHON")
    need(python, "BOARD_PYTHON names no Python with numpy and onnxruntime")
    photos = colour_folder(tmp_path / "photos")
    options = {"device": "ssh:board", "python": python, "runs": 1}
    (run,) = layerscope.bench(colour_classifier(), data=photos, **options).runs
    assert (run.error, run.accuracy.value, run.accuracy.samples) == (None, 0.9, 10)
