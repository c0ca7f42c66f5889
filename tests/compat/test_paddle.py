import warnings

import pytest

paddle = pytest.importorskip("paddle")

from paddle import nn  # noqa: E402
from paddle.static import InputSpec  # noqa: E402
from paddle.vision import models  # noqa: E402

from layerscope.compat.paddle import flops, summary  # noqa: E402
from tests.readers.paddle import nets  # noqa: E402


class Pair(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(9, 4)
        self.fc = nn.Linear(4, 4)
        self.fc.bias.stop_gradient = True

    def forward(self, tokens, x):
        return self.fc(self.words(tokens)), self.fc(x)


class Listed(nn.Layer):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2)

    def forward(self, inputs):
        return self.fc(inputs["a"])


@pytest.mark.parametrize(
    ("build", "arguments"),
    [
        (nets.ResNet, {"input_size": (1, 1, 28, 28)}),
        (models.LeNet, {"input_size": InputSpec([None, 1, 28, 28])}),
        (models.resnet18, {"input_size": (-1, 3, 64, 64)}),
        (models.mobilenet_v3_small, {"input_size": (2, 3, 64, 64)}),
        (models.shufflenet_v2_x0_25, {"input_size": [(1, 3, 64, 64)]}),
        (models.squeezenet1_1, {"input": paddle.ones([1, 3, 64, 64])}),
        (lambda: nn.Linear(4, 5), {"input_size": 4}),
        (lambda: nn.LSTM(16, 32, 2), {"input_size": (40, 230, 16)}),
        (nets.Reader, {"input_size": (2, 3, 16, 40)}),
        (nets.Encoder, {"input_size": (2, 7), "dtypes": "int64"}),
        (Pair, {"input_size": [(1, 3), (2, 4)], "dtypes": ["int64", "float32"]}),
        (Listed, {"input": {"a": paddle.ones([3, 4])}}),
    ],
)
def test_summary_is_paddles(build, arguments, capsys):
    net = build()
    ours = summary(net, **arguments), capsys.readouterr().out
    assert ours == (paddle.summary(net, **arguments), capsys.readouterr().out)


@pytest.mark.parametrize("batch", [{"batch_size": 1}, {"batch_size": -1}, {"dtypes": 1}])
def test_the_older_form(batch, capsys):
    totals = summary(nets.ResNet(), (1, 28, 28), **batch)
    assert totals == {"total_params": 680458, "trainable_params": 678794}
    printed = capsys.readouterr().out
    assert (
        "pass size (MB): 0.84\nParams size (MB): 2.60\nEstimated Total Size (MB): 3.44" in printed
    )


def test_a_frozen_batch_norm_stays_frozen():
    net = nets.ResNet()
    net.stem[1].training = False
    summary(net, (1, 1, 28, 28))
    flops(net, [1, 1, 28, 28])
    assert net.training and not net.stem[1].training


@pytest.mark.parametrize("size", [None, (None, None, 4), (0, 4), "1x4"])
def test_bad_sizes_are_value_errors(size):
    with pytest.raises(ValueError, match="Give"):
        summary(nn.Linear(4, 5), size)


def count_softmax(layer, inputs, output):
    layer.total_ops += 3 * int(output.numel())


@pytest.mark.parametrize(
    ("build", "size", "custom"),
    [
        (nets.ResNet, [1, 1, 28, 28], None),
        (nets.ResNet, [2, 1, 28, 28], {nn.Softmax: count_softmax}),
        (models.mobilenet_v3_small, [1, 3, 64, 64], None),
        (
            lambda: nn.Sequential(nn.Conv2DTranspose(4, 6, 3, 2), nn.LeakyReLU(), nn.AvgPool2D(2)),
            [1, 4, 8, 8],
            None,
        ),
    ],
)
def test_flops_is_paddles(build, size, custom, capsys, monkeypatch):
    net = build()
    ours = flops(net, size, custom, print_detail=True), capsys.readouterr().out
    assert not any(hasattr(layer, "total_ops") for layer in net.sublayers())
    # The original calls int() on arrays of one value, which numpy 2.4 refuses.
    monkeypatch.setattr(paddle.Tensor, "__int__", lambda tensor: int(tensor.numpy().item()))
    assert ours == (paddle.flops(net, size, custom, print_detail=True), capsys.readouterr().out)


def test_flops_of_something_else():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert flops("net", [1, 4]) == -1
    assert "paddle.nn.Layer" in str(caught[0].message)
