import pytest

from tests.onnx.sketch import Sketch
from tests.optimizer.graphs import normal

SIGNAL = {"x": ["n", 4, "t"]}
SIZES = ({"n": 1, "t": 12}, {"n": 3, "t": 31})


@pytest.mark.parametrize("opset", [11, 18])
def test_a_whole_stretch_is_widened_once(made, opset):
    g = Sketch()
    x = g.LeakyRelu(g.conv("x", 4, 4, 3, pads=[3, 1], dilations=[2]))
    x = g.Concat(g.Add(g.Mul(x, normal(1, 4, 1)), "x"), g.Clip(x, "", 6.0), axis=1)
    x = g.MaxPool(x, kernel_shape=[2], strides=[2])
    x = g.ConvTranspose(x, normal(8, 2, 4), strides=[3], pads=[1, 0], output_padding=[1])
    g.conv(g.Div(x, 3.0), 2, 1, 3, group=2, strides=[2], auto_pad="SAME_UPPER")
    ops = made(g.model(SIGNAL, 3, opset=opset), "conv1d-2d", sizes=SIZES)
    assert (ops[0], ops[-1], len(ops)) == ("Unsqueeze", "Squeeze", len(g.nodes) + 2)


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: g.Mul(x, normal(4, 1)),
        lambda g, x: g.Add(x, normal(4)),
        lambda g, x: g.Softmax(x, axis=2),
        lambda g, x: g.Concat(x, x, axis=2),
    ],
)
def test_an_operator_that_depends_on_the_axes_ends_the_stretch(made, build):
    g = Sketch()
    g.conv(build(g, g.conv("x", 4, 4, 1)), 4, 4, 1)
    assert made(g.model({"x": [4, 4, 4]}, 3), "conv1d-2d").count("Squeeze") == 2


def test_an_output_inside_a_stretch_keeps_its_shape(made):
    g = Sketch()
    first = g.conv("x", 4, 4, 3)
    g.conv(g.Relu(first), 4, 4, 3)
    assert made(g.model(SIGNAL, 3, first), "conv1d-2d", sizes=SIZES).count("Unsqueeze") == 1


@pytest.mark.parametrize(("width", "turned"), [(1, True), (2, False)])
def test_a_column_is_turned_into_a_row(made, width, turned):
    g = Sketch()
    g.conv("x", 6, 4, 5, 1, pads=[2, 0, 1, 0], strides=[2, 1], kernel_shape=[5, 1])
    ops = made(g.model({"x": ["n", 4, "t", width]}, 4), "conv1d-2d", sizes=SIZES)
    assert ops == (["Transpose", "Conv", "Transpose"] if turned else None)
