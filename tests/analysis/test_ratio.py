from dataclasses import replace

import numpy as np
import pytest

from layerscope._analysis.ratio import latency_ratio, merge_runs
from tests.clock import ROUNDS, fake_run

TRIALS = 200


def ratios(true_ratio, processes=4, in_turn=True, **noise):
    random = np.random.default_rng(5)
    for _ in range(TRIALS):
        a, b = (
            [fake_run(random, t, **noise) for _ in range(processes)]
            for t in (100, 100 * true_ratio)
        )
        yield latency_ratio(a, b, in_turn=in_turn)


@pytest.mark.parametrize(
    "setting",
    [
        {"process": 0.02},
        {"process": 0.03, "rounds": 0.2},
        {"process": 0.02, "processes": 1},
        {"process": 0.03, "processes": 1, "in_turn": False},
    ],
)
def test_a_file_is_no_different_from_itself_19_times_in_20(setting):
    verdicts = [ratio.verdict for ratio in ratios(1, **setting)]
    assert verdicts.count("no measurable difference") >= 0.95 * TRIALS


def test_the_interval_widens_for_processes_that_differ_more_than_assumed():
    covered = sum(ratio.low <= 0.8 <= ratio.high for ratio in ratios(0.8, process=0.15))
    assert covered >= 0.92 * TRIALS  # 95%, less two standard errors of so few trials


@pytest.mark.parametrize(("true_ratio", "verdict"), [(0.9, "faster"), (1.1, "slower")])
def test_a_tenth_is_seen(true_ratio, verdict):
    found = list(ratios(true_ratio, process=0.015))
    assert sum(ratio.verdict == verdict for ratio in found) >= 0.95 * TRIALS
    assert np.median([ratio.value for ratio in found]) == pytest.approx(true_ratio, rel=0.01)


def test_drift_that_both_share_cancels():
    found = list(ratios(0.9, drift=np.linspace(1, 3, ROUNDS)))
    assert sum(ratio.verdict == "faster" for ratio in found) >= 0.95 * TRIALS


def test_one_sample_each_supports_no_small_claim():
    run = fake_run(np.random.default_rng(0), 100)
    a, b = (replace(run, samples_us=(time,), round_sizes=(1,)) for time in (100.0, 80.0))
    assert latency_ratio([a], [b]).verdict == "no measurable difference"
    assert latency_ratio([a], [replace(b, samples_us=())]) is None


def test_merging_keeps_every_sample_and_any_failure():
    random = np.random.default_rng(0)
    runs = [fake_run(random, time) for time in (100, 200, 300)]
    whole = merge_runs(runs)
    assert whole.samples_us == runs[0].samples_us + runs[1].samples_us + runs[2].samples_us
    assert whole.latency_us.median == pytest.approx(np.median(whole.samples_us))
    assert merge_runs([*runs, fake_run(random, "crashed")]).error == "crashed"
