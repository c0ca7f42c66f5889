"""Weights in blocks of 4 and 8 bits."""

import numpy as np
import onnxruntime
import pytest

from layerscope._onnx import storage
from layerscope._optimizer.build import apply_steps
from layerscope._optimizer.int4 import tasks
from layerscope._optimizer.steps import Int4
from tests.onnx.sketch import Sketch
from tests.optimizer.graphs import normal, saved

INPUTS = 80  # the last block is not full


def run(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"x": x})[0]


def error_of(step, source, x):
    target = source.with_name("out.onnx")
    assert apply_steps(source, [step], source, target)
    return np.linalg.norm(run(target, x) - run(source, x)) / np.linalg.norm(run(source, x))


@pytest.fixture
def layer(tmp_path):
    g = Sketch()
    g.Gemm("x", normal(48, INPUTS), normal(48), transB=1)
    return saved(g.model({"x": ["n", INPUTS]}, 2), tmp_path / "in.onnx")


def test_the_error_is_that_of_a_uniform_grid(layer):
    """32 normal values span about 4.1 deviations, and rounding adds a step over the root of 12."""
    x, (name,) = normal(200, INPUTS, seed=3), tasks.count_weights(layer)
    assert error_of(Int4(), layer, x) == pytest.approx(4.1 / 15 / 12**0.5, rel=0.15)
    assert error_of(Int4({name: 8}), layer, x) < 0.01


def test_rounding_to_samples_lowers_the_error_on_others_like_them(layer, tmp_path):
    mixing = normal(12, INPUTS, seed=1)
    seen, unseen = (normal(300, 12, seed=seed) @ mixing for seed in (2, 3))
    rounded = tasks.round_file(layer, [{"x": seen}], tmp_path)
    assert error_of(Int4(rounded=rounded), layer, unseen) < error_of(Int4(), layer, unseen) / 2


def test_a_layer_with_an_outlier_ranks_as_the_worst(tmp_path):
    g, spiked = Sketch(), normal(64, 64, seed=1)
    spiked[0] = 100  # the grid of its block is then too coarse for the rest
    quiet = g.Mul("x", np.arange(64.0).clip(0, 1))
    g.Add(g.MatMul(quiet, normal(64, 64)), g.MatMul(quiet, spiked))
    path = saved(g.model({"x": ["n", 64]}, 2), tmp_path / "in.onnx")
    errors = tasks.rank_weights(path, {}, [{"x": normal(20, 64, seed=2)}], tmp_path)
    first, second = errors.values()
    assert second > 3 * first > 0


def test_layers_that_share_a_matrix_share_its_blocks(tmp_path):
    g = Sketch()
    weights = g.Identity(normal(64, 64))
    g.MatMul(g.MatMul("x", weights), weights)
    source = saved(g.model({"x": ["n", 64]}, 2), tmp_path / "in.onnx")
    apply_steps(source, [Int4()], source, tmp_path / "out.onnx")
    assert len(storage.load(tmp_path / "out.onnx").graph.initializers) == 3
