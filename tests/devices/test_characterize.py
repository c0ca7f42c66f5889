"""A profile is made on a phone by the C runner, and on a board by its Python."""

import json
import os

import pytest

import layerscope
from tests.devices.parts import need
from tests.prediction.parts import NETWORKS, shorten_characterize


@pytest.mark.usefixtures("home")
def test_a_device_is_characterized(remote, our_runner, net, tmp_path, monkeypatch):
    shorten_characterize(monkeypatch)
    python = os.environ.get("BOARD_PYTHON")
    need(python, "BOARD_PYTHON names no Python with numpy and onnxruntime")
    how = {"runner": our_runner} if remote == "adb" else {"python": python}
    report = layerscope.characterize(tmp_path / "board.json", device=remote, threads=1, **how)
    saved = json.loads((tmp_path / "board.json").read_bytes())
    assert not report.warnings
    assert [row["network"] for row in saved["measurements"] if row["kernels"]] == NETWORKS
    assert "relu after convolution" in saved["fused"]
    prediction = layerscope.summary(net, chip=tmp_path / "board.json").models[0].prediction
    assert 0 < prediction.low_us < prediction.high_us
