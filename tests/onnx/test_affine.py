"""Scales, shifts and 1x1 convolutions next to a convolution. ONNX Runtime is the oracle."""

import pytest

from layerscope._onnx import cleanup, storage, structure
from tests.onnx.sketch import Sketch
from tests.optimizer.graphs import normal, saved

FREE = {"x": ["n", 4, "h", "w"]}
SIZES = ({"n": 1, "h": 7, "w": 9}, {"n": 2, "h": 3, "w": 3})
PADDED = {"pads": [1, 1, 1, 1]}


def scaled_input(scale, shift, *shape, **attributes):
    g = Sketch()
    x = g.Mul(scale, g.Relu("x"))
    g.conv(x if shift is None else g.Add(x, shift), *shape, **attributes)
    return g.model(FREE, 4)


@pytest.mark.parametrize(
    ("scale", "shift", "shape", "attributes"),
    [
        ([0.3], [-0.2], (6, 4, 1, 1), {}),
        (0.3, 4e-5, (6, 4, 3, 3), {}),
        (normal(4, 1, 1) + 3, normal(1, 4, 1, 1), (6, 2, 3, 3), {"group": 2}),
        (0.3, None, (4, 1, 3, 3), {"group": 4, **PADDED}),
        (0.3, 0.2, (6, 4, 1, 1), {"auto_pad": "SAME_UPPER"}),
    ],
)
def test_a_scale_and_shift_move_into_the_next_convolution(made, scale, shift, shape, attributes):
    proto = scaled_input(scale, shift, *shape, **attributes)
    assert made(proto, "fold-scales", sizes=SIZES) == ["Relu", "Conv"]


@pytest.mark.parametrize(
    ("scale", "attributes"), [(0.3, PADDED), (0.3, {"auto_pad": "SAME_LOWER"}), (1e-4, {})]
)
def test_a_shift_passes_no_padding_and_costs_no_digits(made, scale, attributes):
    ops = made(scaled_input(scale, 0.5, 6, 4, 3, 3, **attributes), "fold-scales", sizes=SIZES)
    assert ops == ["Relu", "BatchNormalization", "Conv"]


def test_each_kind_of_step_folds_on_both_sides(made):
    g = Sketch()
    x = g.Sub(2.0, g.Div(g.Sub("x", normal(4, 1, 1)), 3.0))
    g.Sub(1.0, g.Add(g.Div(g.conv(x, 6, 4, 3, 3), 7.0), 0.5))
    assert made(g.model(FREE, 4), "fold-scales", sizes=SIZES) == ["Conv"]


def test_a_scale_that_another_operator_reads_is_kept_for_it(made):
    g = Sketch()
    x = g.Add(g.Mul(g.Relu("x"), 0.3), 0.1)
    g.Add(g.conv(x, 4, 4, 1, 1), x)
    assert "BatchNormalization" in made(g.model(FREE, 4), "fold-scales", sizes=SIZES)


@pytest.mark.parametrize(
    ("channels", "build"),
    [
        (4, lambda g: g.Mul(g.Relu("x"), normal(4))),  # along the width
        (1, lambda g: g.Mul(g.Relu("x"), normal(4, 1, 1))),  # it makes the channels
        (4, lambda g: g.Div(2.0, g.Exp("x"))),
        (4, lambda g: g.Add(g.Relu("x"), 1e-10)),
    ],
)
def test_what_only_looks_like_a_channel_scale_is_left(made, channels, build):
    g = Sketch()
    g.conv(build(g), 6, 4, 1, 1)
    assert made(g.model({"x": [1, channels, 4, 4]}, 4), "fold-scales") is None


def test_an_epsilon_after_a_convolution_stays_an_epsilon(made, tmp_path):
    g = Sketch()
    x = g.Add(g.Relu("x"), 4e-5)  # a learnt bias
    g.Reciprocal(g.Add(g.conv(x, 6, 4, 1, 1), 1e-5))
    model = storage.load(saved(g.model(FREE, 4), tmp_path / "net.onnx"))
    cleanup.clean(model)
    assert structure.epsilons(model) == {"1e-05": 1}


@pytest.mark.parametrize(("pool", "matches"), [("GlobalAveragePool", True), ("Relu", False)])
def test_a_residual_joins_only_a_small_gate(made, pool, matches):
    g = Sketch()
    g.Add("x", g.Mul("x", g.Sigmoid(getattr(g, pool)("x"))))
    ops = made(g.model(FREE, 4), "fold-scales", sizes=SIZES)
    assert ops == ([pool, "Sigmoid", "Add", "Mul"] if matches else None)


@pytest.mark.parametrize(
    ("middle", "second", "attributes", "merges"),
    [
        (8, (3, 8, 1, 1), {}, True),
        (2, (16, 2, 1, 1), {}, False),  # a bottleneck is cheaper than the merged form
        (8, (3, 8, 3, 3), {}, False),
        (8, (3, 8, 1, 1), PADDED, False),
        (8, (3, 8, 1, 1), {"strides": [2, 2]}, False),
        (8, (2, 4, 1, 1), {"group": 2}, False),
    ],
)
def test_two_convolutions_merge_only_if_that_is_equal_and_cheaper(
    made, middle, second, attributes, merges
):
    g = Sketch()
    g.conv(g.conv("x", middle, 4, 3, 3, **PADDED), *second, **attributes)
    assert made(g.model(FREE, 4), "merge-convs", sizes=SIZES) == (["Conv"] if merges else None)
