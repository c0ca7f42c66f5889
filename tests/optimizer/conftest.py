from dataclasses import replace

import numpy as np
import pytest

import layerscope
from layerscope._base.child import Child
from layerscope._measure.latency import Measurement
from layerscope._optimizer import candidates, run, timing
from layerscope._optimizer.int8 import plans
from layerscope._optimizer.int8.savings import Profile
from tests.clock import fake_run
from tests.optimizer.graphs import op_types, saved


class LastingChild(Child):
    """Outlives each call of optimize, since importing the engines takes seconds."""

    def close(self):
        pass


@pytest.fixture(scope="session")
def child(tmp_path_factory):
    lasting = LastingChild(300, tmp_path_factory.mktemp("child"))
    yield lasting
    Child.close(lasting)


@pytest.fixture
def clock(monkeypatch):
    """A fake clock. Set `clock.cost`, from a model's operator types to µs, or to an error."""

    def timed(jobs, schedule, processes):
        timed.passes.append([job.loaded.name for job in jobs])
        return [[measured(job) for _ in range(processes)] for job in jobs]

    def measured(job):
        ops = op_types(job.files[0])
        found = fake_run(random, timed.cost(ops), job.loaded.name, process=0.001, rounds=0.002)
        return Measurement(replace(found, peak_memory_bytes=timed.memory(ops)))

    random = np.random.default_rng(0)
    timed.cost, timed.passes = lambda ops: 1000 + 10 * len(ops), []
    timed.memory = lambda ops: 10**8
    monkeypatch.setattr(timing, "measure_side_by_side", timed)
    # Its costs go by the file's operators, so nothing is known of kernels.
    monkeypatch.setattr(candidates, "can_describe_execution", lambda target: False)
    monkeypatch.setattr(plans.PlanMaker, "_profile", lambda maker, _: Profile(maker.latency, {}))
    monkeypatch.setattr(plans, "find_weight_bits", lambda *_: 7)
    return timed


@pytest.fixture
def optimize(tmp_path, child, clock, monkeypatch):
    """Optimises a ModelProto from in.onnx to out.onnx, on the fake clock."""
    monkeypatch.setattr(run, "Child", lambda *_: child)

    def optimize_proto(proto, input=None, only="layerscope", **flags):
        source = saved(proto, tmp_path / "in.onnx")
        return layerscope.optimize(source, input, output=tmp_path / "out.onnx", only=only, **flags)

    return optimize_proto
