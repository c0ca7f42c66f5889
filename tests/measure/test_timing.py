import itertools
from dataclasses import replace

import numpy as np
import pytest

from layerscope._base.errors import RunError
from layerscope._measure.latency import measure
from layerscope._records import Latency
from layerscope._request import Loaded, Schedule, Source, Target
from layerscope._runtimes.onnxruntime import RUNTIME
from layerscope._sessions.job import Job, plan_run
from layerscope._worker import timing


class FakeClock:
    """Each run takes the next of `times_us`."""

    def __init__(self, times_us):
        self.now, self.runs, self._times = 0, 0, iter(times_us)

    def __call__(self):
        return self.now

    def run(self):
        self.runs += 1
        self.now += int(next(self._times) * 1000)


class FakeSession:
    def __init__(self, name, turns, times_us, fails_at=None):
        self.name, self.turns, self.times, self.fails_at = name, turns, times_us, fails_at
        self.closed = 0

    def open(self):
        return {"load_us": 7.0}

    def warm_up(self, count):
        return 1000.0

    def sample(self, count, settle):
        self.turns.append(self.name)
        if self.turns.count(self.name) == self.fails_at:
            raise RunError("the link was lost")
        return list(itertools.islice(self.times, count))

    def finish(self):
        return {"environment": {"processor": "fake"}}

    def close(self):
        self.closed += 1


def measured(sessions, schedule):
    jobs = [
        Job(RUNTIME, Loaded(one.name, "onnx", Source(None)), Target("onnxruntime"))
        for one in sessions
    ]
    by_name = {session.name: session for session in sessions}
    return [one.run for one in measure(jobs, schedule, lambda job, _: by_name[job.loaded.name])]


def test_samples_are_the_raw_times():
    clock = FakeClock([5, 7.5, 6])
    assert timing.sample(clock.run, 3, clock) == [5, 7.5, 6]


def test_warm_up_outlasts_a_slow_start():
    clock = FakeClock(itertools.chain((90_000 * 0.8**n for n in range(10)), itertools.repeat(9000)))
    assert timing.warm_up(clock.run, clock) == 9000


def test_warm_up_ends_on_a_machine_that_never_settles():
    clock = FakeClock(1000 * 1.2**n for n in itertools.count())
    timing.warm_up(clock.run, clock)
    assert clock.now < 10 * 10**9


def test_statistics_agree_with_numpy():
    samples = np.random.default_rng(0).lognormal(size=37)
    latency = Latency.of(list(samples))
    low, median, high, p90 = np.percentile(samples, [25, 50, 75, 90])
    assert (latency.median, latency.p90, latency.spread, latency.mean) == pytest.approx(
        (median, p90, high - low, samples.mean())
    )


def test_sessions_take_turns_and_neither_is_always_first():
    turns = []
    runs = measured(
        [FakeSession(n, turns, itertools.repeat(10.0)) for n in "ab"], Schedule(runs=45)
    )
    assert turns[:6] == list("abbaab")
    assert [len(run.samples_us) for run in runs] == [45, 45]
    assert (runs[0].load_us, runs[0].environment, runs[0].warnings) == (
        7,
        {"processor": "fake"},
        (),
    )


def test_the_default_fills_its_time():
    session = FakeSession("a", [], itertools.repeat(1000.0))
    (run,) = measured([session], replace(Schedule(), seconds=0.5))
    assert len(run.samples_us) == 500


def test_a_failure_costs_one_row_and_gives_no_latency():
    turns = []
    good, bad = (FakeSession(n, turns, itertools.repeat(10.0), n == "b" and 3) for n in "ab")
    runs = measured([good, bad], Schedule(runs=20))
    assert [(run.error, run.latency_us.median) for run in runs] == [
        (None, 10),
        ("the link was lost", None),
    ]
    assert (good.closed, bad.closed) == (1, 1)


def test_a_noisy_machine_is_reported():
    (run,) = measured([FakeSession("a", [], itertools.cycle([10.0, 20.0]))], Schedule(runs=20))
    assert run.noisy and "noisy" in run.warnings[0]


@pytest.mark.parametrize(
    ("times_us", "waited_us", "crowded"),
    [
        ([200.0] * 10, 1000, True),  # every run had the core for half of its time
        ([105.0] * 10, 50, False),
        ([100.0] * 9 + [1100.0], 1000, False),  # one pause leaves the median alone
        ([100.0] * 6 + [10.0] * 4, 0, False),
        ([], 0, False),
    ],
)
def test_waiting_for_a_core_counts_where_it_moves_the_median(times_us, waited_us, crowded):
    assert timing.is_crowded(times_us, waited_us) is crowded


@pytest.mark.parametrize(("shape", "batch"), [((3, 3, 8, 8), 3), ((3, 8, 8), None), ((), None)])
def test_an_image_s_channels_are_not_taken_for_a_batch(shape, batch):
    loaded = Loaded("m", "onnx", Source(None))
    assert plan_run(Job(RUNTIME, loaded, Target(""), feeds={"x": np.zeros(shape)})).batch == batch


@pytest.mark.parametrize(
    ("spin_s", "least_s", "most_s"), [(0, 0, 0.02), (0.06, 0.06, 0.1), (9, 0.3, 0.32)]
)
def test_a_turn_ends_when_the_threads_have_stopped_spinning(spin_s, least_s, most_s, monkeypatch):
    slept = []
    monkeypatch.setattr(timing, "sleep", slept.append)
    monkeypatch.setattr(timing, "perf_counter", lambda: sum(slept))
    monkeypatch.setattr(timing, "process_time", lambda: min(sum(slept), spin_s))
    timing.wait_until_idle()
    assert least_s <= sum(slept) <= most_s
