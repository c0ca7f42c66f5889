import numpy as np
import pytest

import layerscope
from layerscope._base.child import Child
from layerscope._measure.latency import Measurement
from layerscope._optimizer import candidates, timing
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
        return [[measured(job) for _ in range(processes)] for job in jobs]

    def measured(job):
        return Measurement(fake_run(random, timed.cost(op_types(job.files[0])), job.loaded.name))

    random = np.random.default_rng(0)
    timed.cost = lambda ops: 1000
    monkeypatch.setattr(timing, "measure_side_by_side", timed)
    return timed


@pytest.fixture
def optimize(tmp_path, child, clock, monkeypatch):
    """Optimises a ModelProto from in.onnx to out.onnx, on the fake clock."""
    monkeypatch.setattr(candidates, "Child", lambda *_: child)

    def run(proto, input=None, only="layerscope", **flags):
        source = saved(proto, tmp_path / "in.onnx")
        return layerscope.optimize(source, input, output=tmp_path / "out.onnx", only=only, **flags)

    return run
