"""A short way to write .param files, and ncnn as the judge of their shapes."""

import numpy as np
import pytest

from layerscope import _readers
from layerscope._request import Source, parse_inputs


def write(folder, *lines, weights=None):
    """Each line is "Type bottoms>tops settings", and its layer is named after its first top."""
    rows, blobs = [], 0
    for line in lines:
        kind, wiring, *settings = line.split()
        bottoms, tops = ([*filter(None, side.split(","))] for side in wiring.split(">"))
        rows.append([kind, f"{tops[0]}_layer", len(bottoms), len(tops), *bottoms, *tops, *settings])
        blobs += len(tops)
    text = "\n".join(" ".join(map(str, row)) for row in [[7767517], [len(rows), blobs], *rows])
    (folder / "m.param").write_text(text + "\n")
    if weights is not None:
        (folder / "m.bin").write_bytes(weights)
    return folder / "m.param"


def assert_shapes_are_real(path, inputs=None):
    """Every blob has the shape that a run of ncnn gives it. Returns the graph."""
    ncnn = pytest.importorskip("ncnn")
    loaded = _readers.load(Source(path, parse_inputs(inputs)), run=False)
    graph, net = _readers.read(loaded), ncnn.Net()
    net.opt.num_threads, net.opt.use_winograd_convolution, net.opt.lightmode = 1, False, False
    assert net.load_param(str(path)) == net.load_model(ncnn.DataReaderFromEmpty()) == 0
    extractor = net.create_extractor()
    for name, array in _readers.feeds(loaded).items():
        extractor.input(name, ncnn.Mat(np.ascontiguousarray(array[0])).clone())
    ours = {t.name: t.shape for op in graph.ops if "Detection" not in op.op for t in op.outputs}
    assert ours
    for name, shape in ours.items():
        status, mat = extractor.extract(name)
        real = {1: [], 2: [mat.h], 3: [mat.c, mat.h], 4: [mat.c, mat.d, mat.h]}[mat.dims]
        assert (name, status, shape) == (name, 0, (1, *real, mat.w))
    del extractor, mat
    return graph
