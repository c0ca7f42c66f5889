"""Each metric against a formula, a published example or another library."""

import numpy as np
import pytest

from layerscope import LayerscopeError
from layerscope._analysis.metrics.ctc import edit_distance
from layerscope._analysis.metrics.scorer import MetricScorer
from layerscope._request import Dataset
from layerscope._request.dataset import Item

IMAGE = {"x": np.zeros((1, 3, 8, 8), np.float32)}
RANDOM = np.random.default_rng(0)


def scorer_for(name, outputs, label=None, feeds=IMAGE, classes=(), own=(), labels=()):
    dataset = Dataset("photos", None, label is not None, label_names=labels, class_names=own)
    item = Item(0, "a.png", feeds, label)
    return MetricScorer(name, [outputs], item, dataset, classes), item


def score(name, output, label, **options):
    outputs = output if isinstance(output, dict) else {"y": np.float32(output)}
    scorer, item = scorer_for(name, outputs, label, **options)
    return scorer.score(scorer.answer(outputs, item), item)


@pytest.mark.parametrize(("name", "count"), [("top1", 1), ("top5", 5)])
def test_a_class_is_right_if_few_score_higher(name, count):
    for logits in RANDOM.normal(size=(30, 1, 8)):
        assert score(name, logits, 3).value == ((logits > logits[0, 3]).sum() < count)


def test_one_number_is_a_probability_or_a_logit():
    assert score("top1", [[0.3]], 0).value == score("top1", [[3.0]], 1).value == 1


def test_nan_scores_zero():
    assert score("top1", [[np.nan, 0]], 0) == (0, 1)


@pytest.mark.parametrize(
    ("first", "second", "distance"),
    [("kitten", "sitting", 3), ("flaw", "lawn", 2), ("", "abc", 3), ("same", "same", 0)],
)
def test_edit_distance(first, second, distance):
    assert edit_distance(first, second) == edit_distance(second, first) == distance


def test_ctc_merges_repeats_and_then_drops_blanks():
    steps = np.eye(4)[[1, 1, 0, 1, 2, 2, 3, 0, 2]][None]  # "aab b"
    assert score("ctc", steps, "aab b", own="ab") == (1, 5)
    assert score("ctc", steps.transpose(1, 0, 2), "ab b", classes="ab") == (0.75, 4)
    assert score("ctc", steps, np.array([1, 1, 2, 3, 2, 0, -1])) == (1, 5)


def test_cosine_leaves_out_padding():
    tokens = np.array([[[3, 0], [3, 8], [99, -99]]])
    feeds = {"attention_mask": np.array([[1, 1, 0]])}
    assert score("cosine", tokens, np.array([1.0, 0]), feeds=feeds).value == pytest.approx(3 / 5)


def test_masks_give_intersection_over_union():
    assert score("mask", [[[[0.9, 0.9], [0.1, 0.1]]]], np.array([[1, 0], [1, 0]])) == (1 / 3, 3)
    classes = np.eye(4)[[[0, 1], [1, 3]]].transpose(2, 0, 1)[None]
    found = score("mask", classes, np.array([[0, 1], [0, 255]]))
    assert found.value == (1 / 2 + 1 / 2) / 2


BOXES = np.float32([[0, 0, 10, 10], [20, 20, 30, 30], [40, 40, 50, 50], [60, 60, 70, 70]])
SCORES, CLASSES = np.float32([0.9, 0.8, 0.7, 0.1]), np.array([0, 1, 2, 0])


def yolo_rows():
    """Each box twice, so that suppression has work to do, among empty anchors."""
    centred = np.column_stack([(BOXES[:, :2] + BOXES[:, 2:]) / 2, BOXES[:, 2:] - BOXES[:, :2]])
    rows = np.column_stack([centred, np.eye(3)[CLASSES] * SCORES[:, None]])
    return np.float32(np.vstack([rows, rows * [1, 1, 1.1, 1, 0.9, 0.9, 0.9], np.zeros((20, 7))]))


@pytest.mark.parametrize(
    "outputs",
    [
        {"boxes": BOXES, "labels": CLASSES, "scores": SCORES},
        {"a": BOXES[None], "b": np.float32(CLASSES[None]), "c": SCORES[None]},
        {"end_to_end": np.float32(np.column_stack([BOXES, SCORES, CLASSES]))[None]},
        {"paddle": np.float32(np.column_stack([CLASSES, SCORES, BOXES]))},
        {"v8": yolo_rows().T[None]},
        {"v5": np.insert(yolo_rows(), 4, 1, axis=1)[None]},
    ],
    ids=lambda outputs: next(iter(outputs)),
)
def test_boxes_match_by_class_and_overlap(outputs):
    # An overlap of 9/11, the wrong class, and an overlap of 1/3: one match of three and three.
    truth = np.array([[1, 0, 11, 10, 0], [20, 20, 30, 30, 2], [45, 40, 55, 50, 2]])
    assert score(None, outputs, truth) == (2 * 1 / 6, 6)


def softmax(*shape):
    values = np.exp(RANDOM.normal(size=shape))
    return values / values.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("name", "output", "expected"),
    [
        ("output", RANDOM.normal(size=(1, 1000)), "top1"),
        ("output", softmax(1, 2), "top1"),
        ("output", 224 * RANDOM.random((1, 63)), "cosine"),
        ("output", np.full((1, 64), 1 / 8), "cosine"),
        ("embedding", RANDOM.normal(size=(1, 512)), "cosine"),
        ("output", RANDOM.normal(size=(1, 197, 48)), "cosine"),
        ("output", softmax(1, 40, 97), "ctc"),
        ("output", RANDOM.random((1, 1, 8, 8)), "mask"),
        ("output", RANDOM.normal(size=(1, 21, 8, 8)), "mask"),
        ("output", RANDOM.random((1, 3, 8, 8)), "cosine"),
    ],
)
def test_the_metric_is_chosen_from_the_outputs(name, output, expected):
    scorer = scorer_for(None, {name: np.float32(output)})[0]
    assert scorer.name == expected and "chosen from the outputs" in scorer.notes[0]


def numbering(labels, count, **options):
    outputs = {"y": np.zeros((1, count), np.float32)}
    return scorer_for("top1", outputs, labels[0], labels=labels, **options)[0]


def test_labels_become_the_right_classes():
    eleven = numbering(sorted(map(str, range(11))), 11)
    assert eleven.task.class_numbers["10"] == 10 and "ImageFolder" in eleven.warnings[0]
    assert numbering(["7"], 11).task.class_numbers == {"7": 7}
    assert "'cat' is 0, 'dog' is 1" in numbering(["cat", "dog"], 2).notes[1]
    assert numbering(["Cat", "dog"], 2, own=["dog", "cat"]).task.class_numbers["Cat"] == 1
    synsets = ["n01440764 tench, Tinca tinca", "n01443537 goldfish", "n01484850 white shark"]
    found = numbering(["n01484850", "tench"], 3, classes=synsets).task.class_numbers
    assert found == {"n01484850": 2, "tench": 0}


@pytest.mark.parametrize(
    ("labels", "options", "words"),
    [
        (["n01440764", "n01484850"], {}, "2 different labels.*3 classes.*--classes"),
        (["1", "2", "3"], {}, "label 3, but the model's classes are 0 to 2"),
        (["a", "b", "cats"], {"own": ["a", "b", "cat"]}, "'cats' in photos is not"),
        (["a"], {"classes": ["a", "b"]}, "2 names, but the model has 3"),
    ],
)
def test_labels_are_never_numbered_by_a_guess(labels, options, words):
    with pytest.raises(LayerscopeError, match=words):
        numbering(labels, 3, **options)


@pytest.mark.parametrize(
    ("name", "shape", "label", "words"),
    [
        ("top1", (1, 3), 3, "is 3, but the model's classes are 0 to 2"),
        ("top1", (1, 3, 8, 8), 0, "needs one score for each class.*y is 1x3x8x8"),
        ("top5", (1, 3), 0, "more than 5"),
        ("ctc", (1, 9, 4), "ab", "--classes"),
        ("mask", (1, 1, 8, 8), np.ones((4, 4)), "is 4x4, but the model's mask is 8x8"),
        ("boxes", (1, 3), None, "needs boxes"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_file(name, shape, label, words):
    with pytest.raises(LayerscopeError, match=words) as refusal:
        score(name, np.zeros(shape), label)
    assert "a.png" in str(refusal.value)
