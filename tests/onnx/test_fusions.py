"""Attention, LayerNorm as JAX writes it, and activations before a global max-pool."""

import numpy as np
import pytest
from onnx import TensorProto
from onnxruntime import InferenceSession

from tests.onnx.sketch import Sketch
from tests.optimizer.graphs import ints, normal

SIZES = ({"n": 1, "s": 5, "t": 3}, {"n": 2, "s": 1, "t": 7})


def attention(mask=None, axis=-1, keys=(0, 2, 3, 1), memory="n", inputs=None):
    g = Sketch()

    def heads(x, order):
        return g.Transpose(g.Reshape(g.Tanh(x), ints(0, 0, 2, 4)), perm=order)

    scores = g.MatMul(g.Mul(heads("x", [0, 2, 1, 3]), 0.7), heads("memory", keys))
    scores = g.Div(scores, 2.0)
    weights = g.Softmax(g.Add(scores, "mask") if mask else scores, axis=axis)
    mixed = g.MatMul(weights, heads(g.Neg("memory"), [0, 2, 1, 3]))
    g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), ints(0, 0, 8))
    inputs = inputs or {"x": ["n", "s", 8], "memory": [memory, "t", 8]}
    return g.model(inputs | ({"mask": mask} if mask else {}), 3)


@pytest.mark.parametrize("mask", [None, ["n", 1, 1, "t"], ["s", "t"], [1, 2, "s", "t"]])
def test_attention_is_fused_with_any_mask(made, mask):
    ops = made(attention(mask), "fuse-attention", sizes=SIZES)
    assert "MultiHeadAttention" in ops and not {"MatMul", "Softmax", "Transpose"} & {*ops}


@pytest.mark.parametrize(
    "changes",
    [
        {"axis": 2},
        {"memory": 1},
        {"mask": [3, 1, 1, 4], "inputs": {"x": [1, 4, 8], "memory": [1, 4, 8]}},
    ],
)
def test_what_only_looks_like_attention_is_left(made, changes):
    assert made(attention(**changes), "fuse-attention") is None


def test_keys_that_are_not_transposed_keep_their_meaning(made):
    model = attention(keys=(0, 2, 1, 3), inputs={"x": [1, 4, 8], "memory": [1, 4, 8]})
    assert {"MultiHeadAttention", "Transpose"} <= {*made(model, "fuse-attention")}


def test_attention_is_fused_where_the_keys_are_transposed_in_three_axes(made):
    g = Sketch()
    heads = g.Transpose(g.Reshape("x", ints(3, 5, 2, 4)), perm=[0, 2, 1, 3])
    keys = g.Reshape(g.Transpose(g.Reshape(heads, ints(6, 5, 4)), perm=[0, 2, 1]), ints(3, 2, 4, 5))
    mixed = g.MatMul(g.Softmax(g.Mul(g.MatMul(heads, keys), 0.01)), heads)
    g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), ints(3, 5, 8))
    assert "MultiHeadAttention" in made(g.model({"x": [3, 5, 8]}, 3), "fuse-attention")


def test_a_query_with_only_masked_keys_gives_no_nan_where_the_original_gives_none(made, tmp_path):
    g = Sketch()
    heads = g.Transpose(g.Reshape("x", ints(0, 0, 2, 4)), perm=[0, 2, 1, 3])
    scores = g.Mul(g.MatMul(heads, g.Transpose(heads, perm=[0, 1, 3, 2])), 0.01)
    weights = g.Softmax(g.Add(scores, g.Where(g.Less("mask", 99.0), 0.0, -np.inf)))
    mixed = g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights), heads)
    g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), ints(0, 0, 8))
    assert "IsNaN" not in made(g.model({"x": [1, 3, 8], "mask": [3, 3]}, 3), "fuse-attention")
    feeds = {"x": normal(1, 3, 8), "mask": np.full((3, 3), 100, np.float32)}
    assert np.isfinite(InferenceSession(tmp_path / "out.onnx").run(None, feeds)[0]).all()


def rotary(halves_equal=True, negated=1):
    g = Sketch()
    angles = g.Concat("angles", "angles" if halves_equal else g.Neg("angles"), axis=-1)
    cos, sin = (g.Unsqueeze(table, ints(1)) for table in (g.Cos(angles), g.Sin(angles)))
    halves = [g.Slice("x", ints(start), ints(start + 4), ints(3)) for start in (0, 4)]
    turned = g.Concat(g.Neg(halves[negated]), halves[1 - negated], axis=-1)
    g.Add(g.Mul("x", cos), g.Mul(turned, sin))
    return g.model({"x": ["n", 3, "s", 8], "angles": [1, "s", 4]}, 4)


def test_a_rotary_embedding_is_fused_where_the_batch_shares_its_positions(made):
    assert "RotaryEmbedding" in made(rotary(), "fuse-attention", sizes=SIZES)


@pytest.mark.parametrize("changes", [{"halves_equal": False}, {"negated": 0}])
def test_other_rotations_are_left(made, changes):
    assert made(rotary(**changes), "fuse-attention") is None


def moments_layernorm(axis=1, share=1 / 4, square_axis=None, kept=None):
    """The statistics lose their axis, and get it back from a shape in int32."""
    g = Sketch()
    batch = g.Slice(g.Cast(g.Shape("x"), to=TensorProto.INT32), ints(0), ints(1))
    sizes = kept or ([1, 4] if axis == 1 else [4, 1])
    shape = g.Cast(g.Concat(batch, ints(*sizes).astype("int32"), axis=0), to=TensorProto.INT64)

    def mean(x, axis):
        return g.Mul(g.ReduceSum(x, ints(axis), keepdims=0), share)

    centre = mean("x", axis)
    variance = g.Max(0.0, g.Sub(mean(g.Mul("x", "x"), square_axis or axis), g.Mul(centre, centre)))
    centre, variance = (g.Expand(g.Reshape(x, shape), shape) for x in (centre, variance))
    vector = (1, 4, 1) if axis == 1 else (1, 1, 4)
    gain = g.Mul(g.Reciprocal(g.Sqrt(g.Add(variance, 1e-6))), normal(*vector))
    g.Add(g.Mul(g.Sub("x", centre), gain), normal(*vector, seed=2))
    return g.model({"x": ["n", 4, 4]}, 3)


@pytest.mark.parametrize(("axis", "swap"), [(1, ["Transpose"]), (2, [])])
def test_layernorm_from_two_moments_is_fused(made, axis, swap):
    ops = made(moments_layernorm(axis), "fuse-layernorm", sizes=SIZES)
    assert ops == [*swap, "LayerNormalization", *swap]


@pytest.mark.parametrize("changes", [{"share": 1 / 3}, {"square_axis": 2}, {"kept": [4, 1]}])
def test_other_moments_are_no_layernorm(made, changes):
    assert made(moments_layernorm(**changes), "fuse-layernorm") is None


def test_gelu_is_fused_where_a_number_has_axes(made):
    g = Sketch()
    g.Mul(g.Mul("x", 0.5), g.Add([[[1.0]]], g.Erf(g.Div("x", 2**0.5))))
    assert made(g.model({"x": [2, 3, 4]}, 3), "fuse-gelu") == ["Gelu"]
    assert made(g.model({"x": [4]}, 3), "fuse-gelu") is None


@pytest.mark.parametrize("shift", [0.0, -2.0])  # below zero, the smallest input gives the maximum
@pytest.mark.parametrize(
    ("activation", "pool"),
    [
        (lambda g, x: g.Mul(x, g.Sigmoid(x)), lambda g, x: g.GlobalMaxPool(x)),
        (lambda g, x: g.HardSwish(x), lambda g, x: g.ReduceMax(x, axes=[-1, 1])),
    ],
)
def test_only_the_extremes_are_activated(made, activation, pool, shift):
    g = Sketch()
    pool(g, activation(g, g.Add(g.Sin("x"), shift)))
    ops = made(g.model({"x": ["n", 4, "t"]}, 3), "pool-first", sizes=SIZES)
    assert ops[2:5] == ["ReduceMin", "ReduceMax", "Concat"]


@pytest.mark.parametrize(
    "build",
    [
        lambda g: g.GlobalMaxPool(g.Mul("x", g.Sin("x"))),
        lambda g: g.GlobalAveragePool(g.HardSwish("x")),
        lambda g: g.Add(y := g.HardSwish("x"), g.GlobalMaxPool(y)),
    ],
)
def test_other_pools_and_activations_keep_their_order(made, build):
    g = Sketch()
    build(g)
    assert made(g.model({"x": [1, 4, 9]}, 3), "pool-first") is None
