import random

import numpy as np
import pytest

from layerscope import LayerscopeError, _readers
from layerscope._request import calibration
from layerscope._request.data import arrays
from tests.request.data.parts import load, passthrough, read

ONE = passthrough(x=[1, 3, 4])
TWO = passthrough(ids=["i", 2, 5], mask=["i", 2, 5])
ROWS = np.arange(120.0).reshape(10, 3, 4)


def numbers(dataset):
    return [int(sample.feeds["x"][0, 0, 0]) // 12 for sample in dataset]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("mapped", [False, True])
def test_samples_get_the_models_type_and_their_labels(save, mapped, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_MAP_FROM_BYTES", 0 if mapped else 10**9)
    save(tmp_path / "s.npz", x=ROWS, labels=np.arange(10) % 3)
    loaded, dataset = load(ONE, tmp_path / "s.npz")
    assert [sample.label for sample in dataset] == [0, 1, 2] * 3 + [0]
    assert {feeds["x"].dtype.name for feeds in dataset.feeds()} == {"float32"}
    np.testing.assert_array_equal([feeds["x"] for feeds in dataset.feeds()], ROWS[:, None])
    np.testing.assert_array_equal(_readers.feeds(loaded)["x"], ROWS[:1])


def test_a_short_batch_is_not_filled_with_repeats(tmp_path):
    rows = np.repeat([1, 2, 3], 5).reshape(3, 5)
    np.savez(tmp_path / "s.npz", mask=np.ones_like(rows), ids=rows)
    batches = list(load(TWO, tmp_path / "s.npz")[1].batches())
    assert [batch.feeds["ids"][:, 0].tolist() for batch in batches] == [[1, 2], [3, 0]]
    assert [len(batch.items) for batch in batches] == [2, 1] and batches[1].feeds["mask"].all()


@pytest.mark.parametrize("input", [None, "1x3x5"])
def test_a_folder_of_samples_that_differ_in_size(input, tmp_path):
    for name, shape in (("a", (2, 3, 7)), ("b", (3, 9)), ("c", (1, 1, 3, 4))):
        np.save(tmp_path / f"{name}.npy", np.ones(shape))
    loaded, dataset = load(passthrough(x=["N", 3, "T"]), tmp_path, input)
    assert [feeds["x"].shape[2] for feeds in dataset.feeds()] == [7, 7, 9, 4]
    assert _readers.feeds(loaded)["x"].shape == (1, 3, 5 if input else 7)


def test_a_value_from_input_serves_every_sample(tmp_path):
    np.save(tmp_path / "s.npy", ROWS)
    net = passthrough(x=["N", 3, 4], sr=["i"])
    assert [int(s.feeds["sr"]) for s in read(net, tmp_path / "s.npy", "sr=16000")] == [16000] * 10


def test_parts_are_disjoint_shuffled_and_seeded():
    dataset = load(ONE, ROWS)[1]
    parts = [part.numbers for part in dataset.split(3, 4)]
    assert [len(part) for part in parts] == [3, 4, 3]
    assert sorted(joined := [n for part in parts for n in part]) == list(range(10)) != joined
    assert parts[0] == dataset.split(3)[0].numbers != dataset.split(3, seed=1)[0].numbers
    assert [part.size for part in dataset.split(8, 8)] == [8, 2, 0]


def test_a_shuffled_stream_keeps_its_parts():
    shuffler = random.Random(0)
    first, rest = load(ONE, lambda: shuffler.sample(list(ROWS), 10))[1].split(4)
    assert sorted(numbers(first)) == sorted(numbers(first))
    assert sorted(numbers(first) + numbers(rest)) == list(range(10))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ((row, n) for n, row in enumerate(ROWS)),
        lambda: [({"x": row[None]}, n) for n, row in enumerate(ROWS)],
        lambda: [{"x": ROWS[:6], "labels": np.arange(6)}, {"x": ROWS[6:], "label": [6, 7, 8, 9]}],
        lambda: (ROWS, np.arange(10)),
    ],
)
def test_any_iterable_can_be_read_again(make):
    dataset = load(ONE, make())[1]
    assert numbers(dataset) == [sample.label for sample in dataset] == list(range(10))


def test_a_stream_that_changes_or_raises_is_refused(tmp_path):
    noise = np.random.default_rng(0)
    dataset = load(ONE, lambda: [noise.random((3, 4))])[1]
    with pytest.raises(LayerscopeError, match="other samples"):
        _ = numbers(dataset), numbers(dataset)
    (tmp_path / "broken_data.py").write_text("def samples():\n    yield 1 / 0\n")
    with pytest.raises(LayerscopeError, match=r"broken_data\.py:samples raised ZeroDivision"):
        read(ONE, f"{tmp_path}/broken_data.py:samples")


def test_calibration_takes_a_random_part_of_too_many(monkeypatch):
    monkeypatch.setattr(calibration, "MAX_BYTES", 4 * 48)
    loaded, dataset = load(ONE, ROWS)
    calls, (warning,) = calibration.read_calibration(dataset, _readers.feeds(loaded))
    assert len({feeds["x"].sum() for feeds in calls}) == 4 and "4 of the 10" in warning


@pytest.mark.parametrize(
    ("saved", "net", "words"),
    [
        ({"x": np.ones((9, 4, 3))}, ONE, r"is 1x4x3, which does not fit .* x \(1x3x4\)"),
        ({"x": np.ones(9)}, ONE, "is 9, which does not fit"),
        ({"x": np.ones((0, 3, 4))}, ONE, "holds no samples"),
        ({"x": np.full((1, 3, 4), np.nan)}, ONE, "NaN"),
        ({"x": ROWS, "labels": np.arange(9)}, ONE, "10 samples and 9 labels"),
        ({"ids": np.ones((2, 5), int)}, TWO, r"ids \(2x5\), mask \(2x5\)"),
        ({"ids": np.full((2, 5), 0.5), "mask": np.ones((2, 5))}, TWO, "Save it as int64"),
        ({"ids": np.ones((2, 5), int), "mask": np.ones((3, 5), int)}, TWO, "2 of ids, 3 of mask"),
    ],
)
def test_wrong_arrays_are_refused_by_name(saved, net, words, tmp_path):
    np.savez(tmp_path / "wrong.npz", **saved)
    with pytest.raises(LayerscopeError, match=words) as refusal:
        read(net, tmp_path / "wrong.npz")
    assert "wrong.npz" in str(refusal.value)
