"""The one comparison of outputs, and the detector for outputs that ignore the input."""

import numpy as np
import pytest

from layerscope._analysis.outputs.comparison import Policy, compare_outputs, ignores_input

STRICT = Policy(1e-4, strict=True)


def test_each_tensor_has_its_own_result():
    expected = {"a": np.array([3.0, 4.0]), "b": np.array([1.0])}
    found = compare_outputs(expected, {"b": np.array([1.0]), "a": np.array([3.0, 4.5])})
    assert found.tensors["a"][:2] == (0.5, 0.5 / 5) and found.tensors["b"] == (0, 0, None)
    assert found.fault.startswith("output a has a relative error of 1.0e-01")


def test_other_names_are_matched_by_order_and_a_missing_output_is_named():
    expected = {"a": np.ones(1), "b": np.zeros(1)}
    assert not compare_outputs(expected, {"y": np.ones(1), "z": np.zeros(1)}).fault
    assert compare_outputs(expected, {"b": np.zeros(1)}).fault == "output a is missing"
    assert "not in the reference" in compare_outputs({"y": np.ones(1)}, expected).fault


@pytest.mark.parametrize("policy", [Policy(), STRICT])
@pytest.mark.parametrize(("pixels", "passed"), [(1, True), (10, False)])
def test_one_label_in_ten_thousand_may_differ(policy, pixels, passed):
    labels = np.arange(224 * 224) % 2
    changed = np.concatenate([1 - labels[:pixels], labels[pixels:]])
    assert (compare_outputs({"y": labels}, {"y": changed}, policy).fault is None) is passed


def test_what_passes_strictly_passes_as_a_conversion():
    random, passes = np.random.default_rng(0), 0
    for _ in range(100):
        want = random.random((6, 80)) * 10.0 ** random.integers(-3, 4, (6, 1))
        got = want + random.standard_normal((6, 80)) * 10.0 ** random.integers(-8, -1)
        if not compare_outputs({"y": want}, {"y": got}, STRICT).fault:
            passes += 1
            assert not compare_outputs({"y": want}, {"y": got}).fault
    assert 10 < passes < 90


@pytest.mark.parametrize(
    ("second_input", "second_output", "ignores"),
    [(1, [1, 1e-6], True), (0, [1, 1e-6], False), (1, [1, 1e-5], False), (1, [0.9, 1e-6], False)],
)
def test_only_another_input_with_the_same_outputs_shows_that_it_is_ignored(
    second_input, second_output, ignores
):
    calls = [(0, [1, 1e-6]), (second_input, second_output)]
    assert ignores_input([({"x": np.full(4, x)}, {"y": np.array(y)}) for x, y in calls]) is ignores
