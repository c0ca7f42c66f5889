"""The graphs of ncnn's own benchmark, where they are present beside the repository."""

import csv
import os
from pathlib import Path

import pytest

import layerscope
from tests.readers.ncnn.build import assert_shapes_are_real

FOLDER = Path(__file__).parents[4] / "shared" / "ncnn-published"
ROWS = (FOLDER / "inputs.csv").read_text().splitlines()[1:] if FOLDER.exists() else []
GRAPHS = {name: (FOLDER / "models" / f"{name}.param", shape) for name, shape in csv.reader(ROWS)}
GRAPHS = {name: entry for name, entry in GRAPHS.items() if entry[0].stat().st_size}
# As torchvision publishes it. Caffe's model has the same layers.
GMACS = {"vgg16": 15.47, "vgg16_int8": 15.47}


@pytest.mark.parametrize("name", GRAPHS)
def test_nothing_is_uncounted(name):
    model = layerscope.summary(*GRAPHS[name]).models[0]
    assert model.totals.macs and model.totals.peak_activation_bytes and not model.uncounted
    assert name not in GMACS or round(model.totals.macs / 1e9, 2) == GMACS[name]


@pytest.mark.skipif(not os.environ.get("LAYERSCOPE_SLOW"), reason="set LAYERSCOPE_SLOW=1")
@pytest.mark.parametrize("name", GRAPHS)
def test_every_shape_is_that_of_a_real_run(name):
    assert_shapes_are_real(*GRAPHS[name])
