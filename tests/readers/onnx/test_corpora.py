"""Models that others made: onnx's operator cases and architectures, and files from a hub."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.readers.onnx.build import assert_shapes_are_real, counted

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


@pytest.fixture(scope="module")
def operator_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def true_shapes(outputs):
    for one in outputs:
        if isinstance(one, list):
            yield from true_shapes(one)
        else:
            yield tuple(one.dims) if isinstance(one, onnx.TensorProto) else np.shape(one)


def given_inputs(case, with_data):
    given = {}
    for port, value in zip(case.model.graph.input, case.data_sets[0][0], strict=False):
        if isinstance(value, list) and value:
            given[port.name] = value
        elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            if with_data:
                given[port.name] = np.asarray(value)
            elif value.size and value.ndim:
                given[port.name] = value.shape
    return given


@pytest.mark.parametrize(("with_data", "share"), [(False, 0.8), (True, 0.95)])
def test_no_inferred_shape_is_wrong_on_the_operator_cases(
    operator_cases, with_data, share, monkeypatch
):
    """The cases' stated output shapes are removed, and nothing is run."""
    monkeypatch.setattr("layerscope._readers.onnx.observe.MAX_WEIGHT_BYTES", -1)
    wrong, resolved = [], 0
    for case in operator_cases:
        net = onnx.ModelProto.FromString(case.model.SerializeToString())
        for port in net.graph.output:
            port.ClearField("type")
        shapes = [port.shape for port in counted(net, given_inputs(case, with_data)).outputs]
        truth = list(true_shapes(case.data_sets[0][1]))
        resolved += shapes == truth
        if any(ours not in (None, true) for ours, true in zip(shapes, truth, strict=False)):
            wrong.append(case.name)
    assert wrong == []
    assert resolved > share * len(operator_cases)


@pytest.mark.parametrize("path", sorted(LIGHT.glob("*.onnx")), ids=lambda path: path.stem)
def test_light_models_are_counted_in_full(path):
    result = counted(path)
    assert result.uncounted == ()
    assert result.totals.peak_activation_bytes
    stated = onnx.load(path).graph.output[0].type.tensor_type.shape
    assert result.outputs[0].shape == tuple(dim.dim_value for dim in stated.dim)


@pytest.mark.parametrize(
    ("name", "params", "gmacs"), [("resnet50", 25_557_032, 4.089), ("vgg19", 143_667_240, 19.632)]
)
def test_light_models_match_the_table_of_torchvision(name, params, gmacs):
    totals = counted(LIGHT / f"light_{name}.onnx").totals
    assert (totals.params, round(totals.macs / 1e9, 3)) == (params, gmacs)


@pytest.mark.hub
@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_minilm(hub_file, file):
    path = hub_file("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")
    result = counted(path, "1x64")
    per_layer = 64 * (4 * 384 * 384 + 2 * 384 * 1536) + 2 * 64 * 64 * 384
    assert result.totals.macs == 6 * per_layer == 698_351_616
    assert result.uncounted == ()
    embeddings = (30522 + 512 + 2 + 2) * 384
    assert result.totals.params == embeddings + 6 * (12 * 384 * 384 + 13 * 384)
    assert "encoder.layer.5.attention.self.query" in {layer.path for layer in result.layers}
    assert_shapes_are_real(path.resolve(), "2x9")
