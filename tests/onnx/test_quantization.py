"""Quantising chosen layers. The float model on ONNX Runtime is the oracle."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from layerscope._onnx import storage
from layerscope._onnx.quantization import scales
from layerscope._onnx.quantization.calibration import calibrate
from layerscope._onnx.quantization.operators import find_operators, find_topology
from layerscope._onnx.quantization.plan import Plan
from layerscope._onnx.quantization.prepare import prepare_model
from layerscope._onnx.quantization.sensitivity import measure_sensitivity
from layerscope._onnx.quantization.writer import write_plan
from tests.optimizer.graphs import normal, session

IMAGES = [{"x": normal(1, 8, 6, 6, seed=seed)} for seed in range(24)]
ROWS = [{"x": normal(4, 32, seed=seed)} for seed in range(24)]
IMAGE_PORTS = "(float[1,8,6,6] x) => (float[1,8,6,6] y)"
ROW_PORTS = "(float[4,32] x) => (float[4,32] y)"


def parse(ports, body, **weights):
    """A model in ONNX's text form. Each node is named after its first output."""
    header = '<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]>'
    proto = onnx.parser.parse_model(f"{header} g {ports} {{ {body} }}")
    proto.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    return proto


def kernels(count):
    return {f"w{n}": normal(8, 8, 1, 1, seed=n) / 3 for n in range(count)}


class Quantizer:
    def __init__(self, proto, samples, folder):
        self.samples, self.folder = samples, folder
        self.original, self.prepared = folder / "original.onnx", folder / "prepared.onnx"
        onnx.save(proto, self.original)
        model = storage.load(self.original)
        for node in model.graph.all_nodes():
            node.name = node.outputs[0].name
        storage.save(prepare_model(model), self.prepared)
        model = storage.load(self.prepared)
        self.topology = find_topology(find_operators(model))
        self.calibration = calibrate(model, find_operators(model), samples, folder)

    def write(self, layers, scheme="static", equalize=False):
        model, path = storage.load(self.prepared), self.folder / "int8.onnx"
        write_plan(model, Plan(dict.fromkeys(layers, scheme), 7, equalize), self.calibration)
        storage.save(model, path)
        onnx.checker.check_model(path, full_check=True)
        return path

    def error(self, path):
        """The relative error, with the runtime's own int8 kernels."""
        runs = session(self.original).run, onnxruntime.InferenceSession(path).run
        want, got = (np.float32([run(None, feeds)[0] for feeds in self.samples]) for run in runs)
        return np.linalg.norm(got - want) / np.linalg.norm(want)

    def executed(self, path):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.optimized_model_filepath = str(self.folder / "executed.onnx")
        onnxruntime.InferenceSession(path, options)
        return [node.op_type for node in onnx.load(self.folder / "executed.onnx").graph.node]


@pytest.fixture
def quantizer(tmp_path):
    return lambda proto, samples: Quantizer(proto, samples, tmp_path)


RESIDUAL = """a = Conv(x, w0) r = Relu(a) b = Conv(r, w1) s = Add(b, r) t = Relu(s)
    p = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(t) y = Conv(p, w2)"""


def test_a_chain_is_converted_only_at_its_ends(quantizer):
    made = quantizer(parse(IMAGE_PORTS, RESIDUAL, **kernels(3)), IMAGES)
    assert made.topology.edges("aby") == {"x", "y"}
    assert made.topology.edges("ay") == {"x", "r", "p", "y"}
    assert made.topology.groups("ay") == [{"a"}, {"y"}]
    executed = made.executed(path := made.write("aby"))
    counts = map(executed.count, ("QLinearConv", "QLinearAdd", "QuantizeLinear", "Relu"))
    assert list(counts) == [3, 1, 1, 0] and made.error(path) < 0.05


def test_the_runtime_leaves_a_float_layer_between_int8_ones_in_float(quantizer):
    body = "a = Conv(x, w0) b = Conv(a, w1) r = Relu(b) y = Conv(r, w2)"
    made = quantizer(parse(IMAGE_PORTS, body, **kernels(3)), IMAGES)
    assert made.executed(made.write("ay")).count("QLinearConv") == 2


def test_equalisation_saves_channels_of_small_range(quantizer):
    sizes = np.float32([300, 1, 1, 1, 1, 1, 1, 1]).reshape(1, 8, 1, 1)
    weights = {"k": sizes, "w0": kernels(1)["w0"] / sizes}
    made = quantizer(parse(IMAGE_PORTS, "m = Mul(x, k) y = Conv(m, w0)", **weights), IMAGES)
    assert made.error(made.write("y")) > 0.5
    assert made.error(made.write("y", equalize=True)) < 0.15


def test_an_equalised_relu6_still_clips(quantizer):
    sizes = np.float32([9, 9, 1, 1, 0.1, 0.1, 0.1, 0.1]).reshape(8, 1, 1, 1)
    weights = kernels(2)
    weights = {"w0": weights["w0"] * sizes, "w1": weights["w1"] / sizes.reshape(1, 8, 1, 1)}
    body = "a = Conv(x, w0) c = Clip(a, low, high) y = Conv(c, w1)"
    bounds = {"low": np.array(0, "f"), "high": np.array(6, "f")}
    made = quantizer(parse(IMAGE_PORTS, body, **weights, **bounds), IMAGES)
    assert made.error(made.write("ay")) < 0.08


@pytest.mark.parametrize(
    "gate", ["y = HardSwish(a)", "g = HardSigmoid<alpha = 0.1666667>(a) y = Mul(a, g)"]
)
def test_no_levels_go_to_values_that_hardswish_makes_zero(gate, quantizer):
    bias = np.float32([-500, 0, 0, 0, 0, 0, 0, 0])  # over the full range, a step would be 2
    made = quantizer(parse(IMAGE_PORTS, f"a = Conv(x, w0, b) {gate}", b=bias, **kernels(1)), IMAGES)
    assert made.error(made.write("a")) < 0.05


def test_the_bias_takes_back_the_mean_error_of_rounding():
    weights, mean = normal(1, 5, 64, 3), np.full(64, 10, np.float32)
    rounded = scales.quantize_weights(weights, np.zeros(5, "f"), 7, None, mean)
    assert np.abs(rounded.values).max() == 63
    result = 10 * rounded.values.sum((0, 2, 3)) * rounded.scales + rounded.bias
    np.testing.assert_allclose(result, 10 * weights.sum((0, 2, 3)), atol=1e-3)


def test_a_large_bias_beside_tiny_weights_does_not_overflow(quantizer):
    weights = {"w0": kernels(1)["w0"] * np.float32(1e-9), "bias": normal(8)}
    made = quantizer(parse(IMAGE_PORTS, "y = Conv(x, w0, bias)", **weights), IMAGES)
    assert made.error(made.write("y")) < 0.02


@pytest.mark.parametrize("scheme", ["static", "dynamic"])
@pytest.mark.parametrize(
    "body",
    [
        "m = MatMul(x, w) y = Add(bias, m)",
        "m = Gemm<transB = 1>(x, w, bias) y = Identity(m)",
        "full = Cast<to = 1>(half) t = Transpose(full) m = MatMul(x, t) y = Add(m, bias)",
    ],
)
def test_matrix_multiplications(body, scheme, quantizer):
    weights = {"w": normal(32, 32), "half": normal(32, 32).astype("e"), "bias": 9 * normal(32)}
    made = quantizer(parse(ROW_PORTS, body, **weights), ROWS)
    path = made.write("m", scheme, equalize=True)
    assert ("DynamicQuantizeMatMul" in made.executed(path)) == (scheme == "dynamic")
    assert 0 < made.error(path) < 0.03


def test_a_large_table_is_stored_with_a_scale_for_each_row(quantizer):
    table = normal(8000, 32) * np.geomspace(1e-3, 1, 8000, dtype="f")[:, None]
    ports = "(int64[4] x) => (float[4,32] y)"
    proto = parse(ports, "rows = Gather(table, x) y = Identity(rows)", table=table)
    made = quantizer(proto, [{"x": np.array([0, 1, 2, 3])}])
    assert 0 < made.error(path := made.write("")) < 0.01
    assert path.stat().st_size < 0.3 * table.nbytes


def test_a_float16_file_keeps_its_interface(quantizer):
    ports = ROW_PORTS.replace("float", "float16")
    proto = parse(ports, "m = MatMul(x, w) y = Relu(m)", w=normal(32, 32).astype("e"))
    made = quantizer(proto, [{"x": feeds["x"].astype("e")} for feeds in ROWS])
    graph = onnx.load(path := made.write("m", "dynamic")).graph
    assert (graph.input, graph.output) == (proto.graph.input, proto.graph.output)
    assert 0 < made.error(path) < 0.03


def test_layers_in_branches_are_calibrated_only_where_samples_go(quantizer):
    body = """top = ReduceMax<keepdims = 0>(x) usual = Greater(top, zero)
        y = If(usual) <then_branch = t () => (float[1,8,6,6] r) { a = Conv(x, w0) r = Relu(a) },
                       else_branch = e () => (float[1,8,6,6] b) { b = Conv(x, w1) }>"""
    proto = parse(IMAGE_PORTS, body, zero=np.array(0, "f"), **kernels(2))
    proto.graph.node[2].attribute[0].g.initializer.append(proto.graph.initializer.pop(1))
    made = quantizer(proto, IMAGES)
    assert {name for name, _ in made.calibration} == {"x", "r"}
    assert 0 < made.error(path := made.write("a")) < 0.05
    assert "w0" not in {value.name for value in storage.initializers(storage.load(path))}


def test_fused_attention_becomes_qattention(quantizer):
    ports = "(float[1,4,32] x) => (float[1,4,32] y)"
    body = "y = com.microsoft.Attention<num_heads = 2>(x, w, bias)"
    proto = parse(ports, body, w=normal(32, 96) / 8, bias=normal(96))
    made = quantizer(proto, [{"x": feeds["x"][None]} for feeds in ROWS])
    assert "QAttention" in made.executed(path := made.write("y", "dynamic"))
    assert 0 < made.error(path) < 0.05


def test_each_layers_error_is_that_of_quantising_it_alone(quantizer, tmp_path):
    body = "a = MatMul(x, w0) far = Add(a, shift) b = MatMul(far, w1) y = Sub(b, back)"
    weights = {"w0": normal(32, 32) / 6, "w1": normal(32, 32, seed=5) / 6}
    weights["shift"] = np.full((4, 32), 40, "f")  # which leaves b's input few levels
    made = quantizer(parse(ROW_PORTS, body, back=weights["shift"] @ weights["w1"], **weights), ROWS)
    plan = Plan(dict.fromkeys("ab", "dynamic"), 7)
    model = storage.load(made.prepared)
    errors = measure_sensitivity(model, plan, made.calibration, ROWS, tmp_path)
    assert errors["b"] > 2 * errors["a"]
    for layer in "ab":
        assert errors[layer] == pytest.approx(made.error(made.write(layer, "dynamic")), rel=0.1)
