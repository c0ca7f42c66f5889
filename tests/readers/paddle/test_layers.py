import pickle

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver
from paddle.tensor.math import sum as native_sum
from paddle.vision import models

import layerscope
from layerscope import LayerscopeError
from tests.readers.paddle import nets


def model_of(*args, **options):
    return layerscope.summary(*args, **options).models[0]


class Function(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_resnet_has_a_row_for_every_layer():
    net = nets.ResNet()
    model = model_of(net, (1, 1, 28, 28))
    totals = model.totals
    assert (totals.params, totals.buffers, totals.macs) == (678_794, 1_664, 16_229_888)
    layers = {layer.path: layer for layer in model.layers}
    assert layers.keys() == {"", *dict(net.named_sublayers())}
    assert layers["stem.0"].output_shapes == ((1, 64, 14, 14),)
    assert layers["stem.0"].flops == 14 * 14 * 64 * (2 * 49 + 1)
    assert layers["body.0.units.0"].own_flops == 2 * 64 * 7 * 7  # an add and a ReLU


def test_resnet18_is_the_same_as_in_pytorch():
    torchvision = pytest.importorskip("torchvision")
    ours = layerscope.summary(models.resnet18(), (1, 3, 224, 224)).totals
    theirs = layerscope.summary(torchvision.models.resnet18(), (1, 3, 224, 224)).totals
    assert (ours.macs, ours.params) == (1_814_073_344, 11_689_512)
    assert (ours.flops, ours.peak_activation_bytes) == (theirs.flops, 6_422_528)


def test_mobilenet_v3_is_the_same_as_in_pytorch():
    torchvision = pytest.importorskip("torchvision")
    ours = model_of(models.mobilenet_v3_small(), (1, 3, 224, 224))
    theirs = layerscope.summary(torchvision.models.mobilenet_v3_small(), (1, 3, 224, 224)).totals
    assert not ours.uncounted
    assert (ours.totals.params, round(ours.totals.macs / 1e9, 3)) == (2_542_856, 0.057)
    assert (ours.totals.macs, ours.totals.flops) == (theirs.macs, theirs.flops)


@pytest.mark.parametrize(
    ("build", "shape", "macs"),
    [
        (lambda: nn.LSTM(8, 16, 2), (3, 5, 8), 15 * 4 * 16 * (8 + 16 + 16 + 16)),
        (lambda: nn.GRU(8, 16, direction="bidirect"), (3, 5, 8), 2 * 15 * 3 * 16 * 24),
        (lambda: nn.SimpleRNN(8, 16, time_major=True), (5, 3, 8), 15 * 16 * 24),
        (lambda: nn.RNN(nn.LSTMCell(8, 16)), (3, 5, 8), 15 * 4 * 16 * 24),
        (
            lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 32), 2),
            (3, 7, 16),
            2 * 21 * (4 * 16 * 16 + 2 * 16 * 32 + 2 * 7 * 16),
        ),
        (lambda: nn.Conv1D(4, 6, 3, groups=2), (2, 4, 10), 2 * 6 * 8 * 2 * 3),
        (lambda: nn.Conv3DTranspose(2, 3, 2, 2), (1, 2, 4, 4, 4), 2 * 64 * 3 * 8),
        (lambda: nn.utils.weight_norm(nn.Linear(4, 5)), (2, 4), 2 * 4 * 5),
        (lambda: Function(lambda x: x @ x.T), (3, 5), 3 * 3 * 5),
        (lambda: Function(lambda x: paddle.matmul(x=x, y=x, transpose_x=True)), (3, 5), 5 * 5 * 3),
        (lambda: Function(lambda x: paddle.addmm(x, x, x)), (4, 4), 64),
        (lambda: Function(lambda x: paddle.einsum("ij,kj->ik", x, x)), (3, 5), 45),
        (
            lambda: Function(lambda x: nn.functional.scaled_dot_product_attention(x, x, x)),
            (2, 7, 4, 8),
            2 * 2 * 4 * 7 * 7 * 8,
        ),
    ],
)
def test_macs_by_formula(build, shape, macs):
    model = model_of(build(), shape)
    assert (model.totals.macs, model.uncounted) == (macs, ())


def test_an_operator_imported_by_name_is_seen():
    net = Function(lambda x: native_sum(x))
    assert model_of(net, (3, 5)).totals.flops == 15


@pytest.mark.parametrize(
    ("function", "op"),
    [(paddle.linalg.det, "det"), (lambda x: paddle.to_tensor(x.numpy() @ x.numpy()), "numpy")],
)
def test_what_is_unknown_is_not_free(function, op):
    assert [one.op for one in model_of(Function(function), (4, 4)).uncounted] == [op]


def test_a_rule_of_ones_own_counts_an_unknown_operator(monkeypatch):
    monkeypatch.setattr("layerscope._analysis.cost._rules", {})
    layerscope.register_cost("inverse", lambda inputs, outputs: inputs[0][0] ** 3)
    assert model_of(Function(paddle.inverse), (4, 4)).totals.macs == 64


def test_tied_and_frozen_weights():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    first.bias.stop_gradient = True
    model = model_of(nn.Sequential(first, second, first), (1, 4))
    assert (model.totals.params, model.totals.trainable_params, model.totals.macs) == (24, 20, 48)
    assert model.layers[1].calls == 2


def test_backward_macs():
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1D(8), nn.Linear(8, 2))
    training = model_of(net, (3, 4), train=True).training
    assert training.backward_macs == 3 * 32 + 2 * 3 * 16  # the input needs no gradient
    assert training.saved_activation_bytes is None
    assert not net[1]._mean.numpy().any()


def test_paddle_model_knows_its_inputs():
    wrapped = paddle.Model(nets.ResNet(), paddle.static.InputSpec([None, 1, 28, 28], name="image"))
    model = model_of(wrapped)
    assert model.totals.macs == 16_229_888 and "taken as 1" in model.notes[0]


def test_to_static_is_looked_into_and_left_on():
    net = paddle.jit.to_static(nn.Linear(4, 5), input_spec=[paddle.static.InputSpec([2, 4])])
    forward = net.forward
    assert model_of(net).totals.macs == 40
    assert net.forward is forward
    assert paddle.jit.dy2static.program_translator.ProgramTranslator().enable_to_static


def test_inputs_by_name_dtype_and_dict():
    assert model_of(nets.Encoder(), "tokens=2x7").inputs[0].dtype == "int64"
    net = Function(lambda inputs: inputs["a"] @ inputs["b"])
    assert model_of(net, {"a": (2, 3), "b": (3, 4)}).totals.macs == 24
    assert model_of(nn.Linear(4, 5), np.ones((2, 4))).inputs[0].dtype == "float32"
    with pytest.raises(LayerscopeError, match=r"no input called image.*takes tokens"):
        layerscope.summary(nets.Encoder(), "image=2x7")
    with pytest.raises(LayerscopeError, match="does not say what input"):
        layerscope.summary(nets.Encoder())


class Restless(nn.Layer):
    """Changes all that it can while it runs."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1D(4), nn.Dropout())
        self.head = nn.Linear(4, 2)
        self.register_buffer("seen", paddle.zeros([1]))
        self.history = []

    def forward(self, x):
        self.seen.add_(paddle.ones([1]))
        self.head.bias[0] = 7.0
        self.history.append(x)
        self.last = x.scale_(2.0)
        return self.head(self.body(x[:, :4] + paddle.rand([1])) + x)


def snapshot(net, x):
    layers = net.sublayers(include_self=True)
    return (
        [(sorted(vars(one)), one.training, list(one._buffers)) for one in layers],
        [(k, v.numpy().tolist(), v.stop_gradient) for k, v in net.state_dict().items()],
        (len(net.history), x.numpy().tolist(), paddle.is_grad_enabled()),
        [dict(vars(owner)) for owner in (paddle._C_ops, paddle.Tensor, paddle.tensor.math)],
        [state.current_seed() for state in paddle.get_rng_state()],
    )


@pytest.mark.parametrize("width", [4, 5])
@pytest.mark.parametrize("train", [False, True])
def test_nothing_is_left_changed(width, train):
    net, x = Restless(), paddle.ones([2, width])
    net.body[1].training = False
    paddle.seed(3)
    expected = paddle.rand([2]).tolist()
    paddle.seed(3)
    before = snapshot(net, x)
    if width == 4:
        assert layerscope.summary(net, x, train=train).totals.macs == 2 * (16 + 8)
    else:
        with pytest.raises(LayerscopeError):
            layerscope.summary(net, x, train=train)
    assert snapshot(net, x) == before
    assert paddle.rand([2]).tolist() == expected


def test_a_quantiser_keeps_its_scales_and_they_are_no_parameters():
    quanter = FakeQuanterWithAbsMaxObserver()
    config = paddle.quantization.QuantConfig(activation=quanter, weight=quanter)
    net = paddle.quantization.QAT(config).quantize(nn.Sequential(nn.Linear(4, 3)))
    before = {name: tensor.tolist() for name, tensor in net.state_dict().items()}
    assert layerscope.summary(net, (2, 4), train=True).totals.params == 4 * 3 + 3
    assert {name: tensor.tolist() for name, tensor in net.state_dict().items()} == before


def test_a_wrong_shape_names_the_layer(capfd):
    with pytest.raises(LayerscopeError) as caught:
        layerscope.summary(nets.ResNet(), (1, 3, 28, 28))
    message = str(caught.value)
    assert "x=1x3x28x28 in stem.0 (Conv2D, given 1x3x28x28)" in message and "--input" in message
    assert "\n" not in message and ".cc" not in message
    assert capfd.readouterr() == ("", "")


def test_layers_that_can_not_be_looked_into(saved):
    with pytest.raises(LayerscopeError, match="Give the path"):
        layerscope.summary(paddle.jit.load(str(saved[".json"] / "marked")), (1, 2))
    with paddle.LazyGuard():
        lazy = nn.Linear(4, 4)
    with pytest.raises(LayerscopeError, match="LazyGuard"):
        layerscope.summary(lazy, (1, 4))


def test_a_checkpoint_is_loaded_into_a_copy(tmp_path):
    trained, fresh = nn.Linear(2, 2), nn.Linear(2, 2)
    trained.bias.set_value(np.array([3, 5], "float32"))
    for name, content in (
        ("flat", trained.state_dict()),
        ("nested", {"model": trained.state_dict(), "epoch": 3}),
    ):
        paddle.save(content, str(tmp_path / name))
        assert (
            model_of(fresh, (1, 2), checkpoint=tmp_path / name, weights=True).weights[1].values.mean
            == 4
        )
    assert not fresh.bias.numpy().any()
    with pytest.raises(LayerscopeError, match=r"weight has the shape \(2, 2\)"):
        layerscope.summary(nn.Linear(2, 3), (1, 2), checkpoint=tmp_path / "flat")
    with pytest.raises(
        LayerscopeError, match=r"lacks 2 of the model's 2 tensors, such as 0\.weight"
    ):
        layerscope.summary(nn.Sequential(fresh), (1, 2), checkpoint=tmp_path / "flat")
    (tmp_path / "cut").write_bytes((tmp_path / "flat").read_bytes()[:60])
    with pytest.raises(LayerscopeError, match=r"not a whole \.pdparams"):
        layerscope.summary(fresh, (1, 2), checkpoint=tmp_path / "cut")


def test_a_checkpoint_with_objects_needs_trust(tmp_path):
    net, path = nn.Linear(2, 2), tmp_path / "w.pdparams"
    arrays = {name: np.ones(value.shape, "float32") for name, value in net.state_dict().items()}
    path.write_bytes(pickle.dumps({**arrays, "folder": tmp_path}))
    with pytest.raises(LayerscopeError, match=r"pathlib.*--trust"):
        layerscope.summary(net, (1, 2), checkpoint=path)
    assert (
        model_of(net, (1, 2), checkpoint=path, trust=True, weights=True).weights[0].values.min == 1
    )


def test_every_operator_is_timed_on_its_layer():
    net = nets.ResNet()
    report = layerscope.profile(net, (1, 1, 28, 28), runs=3, warmup=1, threads=1)
    (run,), (model,) = report.runs, report.models
    assert (run.runtime, run.error, run.precision, run.batch) == ("paddle", None, "float32", 1)
    assert [kernel.operators for kernel in run.kernels] == [
        (n,) for n in range(len(model.operators))
    ]
    assert sum(kernel.macs for kernel in run.kernels) == 16_229_888
    assert run.kernels[0].layers == ("stem.0",) and all(k.time_us > 0 for k in run.kernels)
    assert net.training and not net.stem[1]._mean.numpy().any()


def test_the_command_line_builds_and_times_a_class(cli):
    done = cli(
        "profile", f"{nets.__file__}:ResNet", "-i", "1x1x28x28", "--runs", 3, "--format", "json"
    )
    assert done.returncode == 0, done.stderr
    assert '"macs": 16229888' in done.stdout and '"runtime": "paddle"' in done.stdout


def test_every_timed_run_starts_from_the_same_state():
    class Decoder(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.cache = [paddle.ones([1, 4])]
            self.register_buffer("steps", paddle.zeros([1]))

        def forward(self, x):
            self.cache.append(x)
            self.steps.add_(paddle.ones([1]))
            assert len(self.cache) <= 3 and self.steps.item() <= 2
            return x @ paddle.concat(self.cache).T

    report = layerscope.profile(Decoder(), (2, 4), threads=1, warmup=2, runs=5)
    assert (report.runs[0].error, report.totals.macs) == (None, 2 * 3 * 4)
    assert "changes cache, steps" in " ".join(report.runs[0].notes)


class Calling(paddle.nn.Layer):
    def __init__(self, body):
        super().__init__()
        self.body, self.linear = body, paddle.nn.Linear(4, 4)

    def forward(self, x):
        return self.body(self, x)


@pytest.mark.parametrize("rows", [3, 30])
@pytest.mark.parametrize("cdist", [lambda x: paddle.cdist(x, x), lambda x: x.cdist(x, p=2)])
def test_euclidean_distances_are_a_matrix_multiplication(cdist, rows):
    report = layerscope.summary(Calling(lambda _, x: cdist(x)), (rows, 4))
    assert (report.totals.macs, report.uncounted) == (rows * rows * 4, [])


def test_a_gradient_in_forward_is_a_lower_bound():
    def body(self, x):
        x = x.detach()
        x.stop_gradient = False
        return paddle.grad(self.linear(x).sum(), x)[0]

    layer = Calling(body)
    report = layerscope.summary(layer, (2, 4))
    assert (report.totals.macs, [entry.op for entry in report.uncounted]) == (32, ["grad"])
    assert report.totals.trainable_params == 20 and not layer.linear.weight.stop_gradient


def test_an_error_in_the_layer_s_code_does_not_blame_the_input():
    with pytest.raises(layerscope.LayerscopeError, match=r"model's code at test_layers\.py"):
        layerscope.summary(Calling(lambda self, x: self.missing(x)), (2, 4))
