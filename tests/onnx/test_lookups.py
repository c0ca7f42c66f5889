import numpy as np
import pytest
from onnx import TensorProto

from tests.onnx.sketch import Sketch
from tests.optimizer.graphs import assert_same_outputs, ints, normal

IDS = {"x": (TensorProto.INT64, ["n", 3])}
EDGES = np.array([[0, 4, 5], [-1, -5, -6], [2, 2**40, -(2**40)]])
DEPTH = np.arange(5)


def equal(g, numbers=DEPTH):
    return g.Cast(g.Equal(g.Unsqueeze("x", ints(2)), numbers), to=TensorProto.FLOAT)


def onehot(g, values=(0.0, 1.0), **attributes):
    return g.OneHot("x", np.array(5), values, **attributes)


@pytest.fixture
def rewritten(made, tmp_path):
    def rewrite(g):
        ops = made(g.model(IDS, 3), "onehot-gather", same=False)
        if ops:
            assert_same_outputs(tmp_path / "in.onnx", tmp_path / "out.onnx", {"x": EDGES})
        return ops

    return rewrite


@pytest.mark.parametrize("encode", [equal, onehot])
def test_one_gather_holds_for_indices_out_of_range(rewritten, encode):
    g = Sketch()
    x = g.Add(g.MatMul(encode(g), normal(5, 8)), normal(1, 1, 8))
    g.Mul(x, g.Tanh(x))
    ops = rewritten(g)
    assert (ops[-1], ops.count("Gather")) == ("Gather", 1)


def test_a_constant_for_each_position_stays_out_of_the_table(rewritten):
    g = Sketch()
    g.Add(g.MatMul(equal(g), normal(5, 8)), normal(3, 8))
    assert rewritten(g)[-2:] == ["Gather", "Add"]


@pytest.mark.parametrize(
    ("encode", "matrix"),
    [
        (lambda g: equal(g, ints(0, 1, 1, 3, 4)), normal(5, 8)),
        (lambda g: onehot(g, (0.1, 0.9)), normal(5, 8)),
        (lambda g: onehot(g, axis=1), normal(3, 8)),
        (equal, np.full((5, 8), np.inf)),
    ],
)
def test_what_is_no_lookup_is_left(rewritten, encode, matrix):
    g = Sketch()
    g.MatMul(encode(g), matrix)
    assert rewritten(g) is None
