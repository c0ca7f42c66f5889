"""Reports for the renderers' tests. All but the profile are made up, with round figures."""

import functools
from dataclasses import replace
from pathlib import Path

import layerscope
from layerscope import Report
from layerscope._onnx.demo_network import demo_network
from layerscope._records import (
    Accuracy,
    Candidate,
    Change,
    Check,
    Comparison,
    Generation,
    Latency,
    Model,
    Ratio,
    Run,
    Totals,
)

RELEASED = Path(__file__).parents[1] / "report/released/schema-1"
FOUR_TIMES = Ratio(0.26, 0.24, 0.28, "faster")


@functools.cache
def profiled():
    return layerscope.profile(demo_network(), runs=3, warmup=1, threads=1)


def timed(name, median_us, **fields):
    samples = (median_us * 0.99, median_us, median_us * 1.01)
    return Run(name, "onnxruntime", latency_us=Latency.of(samples), samples_us=samples, **fields)


def compared(passed=True, after_us=2000, ratio=FOUR_TIMES):
    totals = (Change("macs", 100, 100), Change("latency_us", 8000, after_us))
    message = "the outputs agree" if passed else "the outputs differ"
    return Report(
        "compare",
        runs=(timed("a.onnx", 8000), timed("b.onnx", after_us)),
        checks=(Check("outputs", "b.onnx", passed, message),),
        comparison=Comparison("a.onnx", "b.onnx", totals, latency=ratio),
    )


def optimised(effect="rounding", **changes):
    report = compared(**changes)
    chosen = Candidate("fast", "faster", True, True, ("fold",), run=1, effect=effect)
    candidates = (
        Candidate("original", "original", passed=True, run=0),
        Candidate("onnx-ir", "same as original", passed=True, run=0),
        replace(chosen, ratio=report.comparison.latency, relative_error=0.34),
    )
    return replace(report, command="optimize", candidates=candidates, output="b.onnx")


def swept():
    """Eight models of nearly equal cost, of which the last is the fastest."""
    names = [f"/home/user/experiments/zoo/net{n}.onnx" for n in range(8)]
    return Report(
        "sweep",
        models=tuple(Model(name, totals=Totals(macs=1000 + n)) for n, name in enumerate(names)),
        runs=tuple(
            timed(name, 1003 - n, warnings=(f"Warning {n}.",)) for n, name in enumerate(names)
        ),
    )


def scored():
    """Three runs with accuracies. "middle" is slower and less accurate than "small"."""
    rows = (("large", 900, 0.98), ("middle", 500, 0.9), ("small", 200, 0.95))
    runs = [
        timed(name, us, accuracy=Accuracy("top1", value, value - 0.01, value + 0.01, 500, "labels"))
        for name, us, value in rows
    ]
    return Report("bench", runs=tuple(runs))


def generating():
    rows = (Generation(128, 32, 50_000, 40.0), Generation(1024, 32, 400_000, 25.0))
    return Report("bench", runs=tuple(Run("lm", "torch", generation=row) for row in rows))
