"""The fit recovers a made-up device, whose costs are known."""

import numpy as np
import pytest
from scipy.optimize import nnls

from layerscope import _readers
from layerscope._analysis.prediction.fit import Timing, _solve_nonnegative
from layerscope._analysis.prediction.predict import predict
from layerscope._analysis.prediction.steps import list_steps
from layerscope._analysis.prediction.training import _find_covering_factor, fit_profile
from layerscope._analysis.prediction.work import list_work
from layerscope._measure.characterization.networks import build_network
from layerscope._measure.characterization.to_onnx import build_onnx
from layerscope._request import Source

FAMILIES = ("inverted", "separable", "basic", "plain", "fused_inverted", "bottleneck")
FACTS = {"name": "made-up", "source": "", "runtime": "onnxruntime", "precision": "float32"}


def time_on_paper(work):
    """The device works in blocks of 8, fuses ReLU and BatchNorm, and is slow at depthwise."""
    if work.kind.startswith(("relu after", "relu6 after", "batch norm after")):
        return 0
    mac = 4e-4 if "depthwise" in work.kind else 1e-4
    return 2 + mac * work.counts.get("macs", 0) + 1e-3 * work.counts.get("outputs", 0)


@pytest.fixture(scope="module")
def networks():
    found = []
    for name in (f"{family}-{variant}" for variant in range(6) for family in FAMILIES):
        graph = _readers.read(_readers.load(Source(build_onnx(build_network(name))), run=False))
        steps = list_steps(graph)
        kernels = [
            (time_on_paper(work), () if work.kind == "layout change" else work.operators)
            for work in list_work(steps, 8)[1:]
            if time_on_paper(work)
        ]
        found.append((graph, Timing(name[:-2], steps, sum(time for time, _ in kernels), kernels)))
    return found


@pytest.mark.parametrize(("by_kernel", "tolerance"), [(True, 0.03), (False, 0.1)])
def test_new_networks_are_predicted(networks, by_kernel, tolerance):
    timings = [timing if by_kernel else timing._replace(kernels=()) for _, timing in networks]
    profile = fit_profile(timings[:30], 2, [8, 16], **FACTS)
    predicted = [predict(graph, profile).prediction.latency_us for graph, _ in networks[30:]]
    assert predicted == pytest.approx([t.latency_us for t in timings[30:]], rel=tolerance)
    assert "relu after convolution" in profile.fused
    assert "silu after convolution" not in profile.fused
    assert profile.channel_block == 8 or not by_kernel


def test_the_interval_is_that_of_the_held_out_errors(networks):
    """One family is twice as slow as the others imply, which only leaving it out can show."""
    timings = [
        timing._replace(kernels=(), latency_us=timing.latency_us * (1 + (timing.family == "plain")))
        for _, timing in networks
    ]
    assert fit_profile(timings, 6, [8], **FACTS).errors.interval == pytest.approx(2, rel=0.15)


def test_the_covering_factor_is_a_conformal_quantile():
    ratios = [1 + n / 100 for n in range(1, 19)] + [0.5]
    assert _find_covering_factor(ratios, 0.9) == 1.18  # number 18 of 19, as 0.9 x 20 is 18
    assert _find_covering_factor(ratios[-3:], 0.9) == 2


@pytest.mark.parametrize("seed", range(5))
def test_the_solver_agrees_with_scipy(seed):
    random = np.random.default_rng(seed)
    counts, times = random.normal(size=(40, 12)), random.normal(size=40)
    found = _solve_nonnegative(counts.T @ counts, counts.T @ times, np.ones(12, bool))
    np.testing.assert_allclose(found, nnls(counts, times)[0], atol=1e-9)
