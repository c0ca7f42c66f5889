import numpy as np
import pytest

from layerscope._analysis.metrics.scores import Scores, check_drop, measure_drop
from layerscope._records import format_share


def scores(values, weights=None, against="labels"):
    values = np.array(values, float)
    return Scores("top1", against, values, np.ones(len(values)) if weights is None else weights)


@pytest.mark.parametrize(
    ("hits", "count", "low", "high"),
    # Newcombe (1998), "Two-sided confidence intervals for the single proportion", method 3.
    [(81, 263, 0.2553, 0.3662), (15, 148, 0.0624, 0.1605), (0, 20, 0, 0.1611)],
)
def test_hits_get_wilsons_interval(hits, count, low, high):
    found = scores(np.arange(count) < hits).accuracy()
    assert (found.value, found.samples) == (pytest.approx(hits / count), count)
    assert (found.low, found.high) == pytest.approx((low, high), abs=1e-4)


def test_the_intervals_hold_the_truth_19_times_in_20():
    random, means, drops = np.random.default_rng(0), 0, 0
    for _ in range(400):
        found = scores(random.beta(8, 2, 30), random.integers(5, 40, 30)).accuracy()
        means += found.low <= 0.8 <= found.high
        luck = random.random(200)
        drop = measure_drop(scores(luck < 0.9), scores(luck < 0.88))
        drops += drop.low <= 0.02 <= drop.high
    assert 0.92 <= means / 400 <= 0.98 and drops / 400 >= 0.95


@pytest.mark.parametrize(("lost", "passed"), [(0, True), (1, True), (2, False)])
def test_the_measured_drop_decides_and_doubt_is_stated(lost, passed):
    check = check_drop("b", scores(np.arange(100) < 90), scores(np.arange(100) < 90 - lost), 0.01)
    assert check.passed == passed and "more samples would tell" in check.message


def test_many_samples_leave_no_doubt():
    same = scores(np.ones(1000), against="reference")
    assert check_drop("b", same, same, 0.01).message.endswith("within the limit of 1")


def test_only_a_perfect_figure_is_shown_as_100_percent():
    shown = list(map(format_share, (1, 0.999999, 0.9951, 0.9)))
    assert shown == ["100%", "99.99%", "99.51%", "90.0%"]
