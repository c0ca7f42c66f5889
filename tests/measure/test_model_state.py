"""Every timed run starts from the state in which the model was counted."""

import random
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import layerscope
from layerscope import _readers
from layerscope._readers.pytorch.live import warn_of_state
from layerscope._request import Source, parse_inputs
from tests.readers.pytorch.cases import Net

pytestmark = pytest.mark.filterwarnings("ignore")
QUICK = {"threads": 1, "warmup": 2, "runs": 5}


def _grow(self, x):
    self.cache = torch.cat([self.cache, x])
    return self.cache


def _append(self, x):
    self.cache.append(x)
    return torch.cat(list(self.cache))


def _integrate(self, x):
    self.cache = x if self.cache is None else self.cache + x
    return self.cache


def _stream(self, x):
    joined = torch.cat([self.cache, x])
    self.cache.data.copy_(x)
    return joined


def _advance(self, x):
    self.cache += 1
    return x.repeat(int(self.cache), 1)


STATEFUL = [
    (_grow, lambda: nn.Buffer(torch.zeros(0, 4))),
    (_append, list),
    (_append, lambda: deque(maxlen=9)),
    (_integrate, lambda: None),
    (_stream, lambda: nn.Buffer(torch.zeros(2, 4))),
    (_advance, lambda: 0),
    (_advance, lambda: np.zeros(())),
]


def recorded(body, results):
    def forward(self, *args):
        result = body(self, *args)
        results.append(result.tolist())
        return result

    return forward


def load(net):
    return _readers.load(Source(net, parse_inputs((2, 4))), run=True)


@pytest.mark.parametrize(("body", "start"), STATEFUL)
def test_every_run_of_every_row_starts_from_the_same_state(body, start):
    results = []
    net = Net(recorded(body, results), cache=start())
    report = layerscope.bench([net], torch.ones(2, 4), **{**QUICK, "threads": [1, 2]})
    first = body(Net(body, cache=start()), torch.ones(2, 4)).tolist()
    assert len(results) > 14
    assert sum(result != first for result in results) <= 2  # each row's one test for state
    assert all("changes cache" in " ".join(run.notes) for run in report.runs)


@pytest.mark.parametrize(("body", "start"), STATEFUL)
def test_a_conversion_warns_of_state(body, start):
    assert "(cache)" in warn_of_state(load(Net(body, cache=start())))[0]


def test_the_profiled_runs_are_the_counted_one():
    net = Net(lambda self, x: x @ _grow(self, x).T, cache=torch.zeros(3, 4))
    report = layerscope.profile(net, (2, 4), **QUICK)
    assert [k.macs for k in report.runs[0].kernels if k.kind == "matmul"] == [2 * 5 * 4]


def test_a_cache_among_the_inputs_is_state_too():
    sizes, cache = [], []
    net = Net(lambda _, x, cache: cache.append(x) or sizes.append(len(cache)) or x + len(cache))
    layerscope.bench([net], args=(torch.ones(2), cache), **QUICK)
    assert sizes[-5:] == [1] * 5
    assert not cache


def test_a_script_is_reset():
    class Growing(nn.Module):
        def __init__(self):
            super().__init__()
            self.cache = torch.zeros(0, 4)

        def forward(self, x):
            self.cache = torch.cat([self.cache, x])
            assert len(self.cache) <= 4
            return self.cache

    run = layerscope.bench([torch.jit.script(Growing())], (2, 4), **QUICK).runs[0]
    assert run.error is None and "changes cache" in run.notes[0]


def test_what_is_computed_once_or_only_stored_is_no_state():
    builds = []

    def body(self, x):
        if self.grid is None:
            builds.append(1)
            self.grid = torch.arange(4.0)
        self.last = self.layer(x + self.grid)
        return self.last

    net = Net(body, grid=None, layer=nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 4)))
    prune.l1_unstructured(net.layer[1], "weight", 0.5)
    assert not warn_of_state(load(net))
    run = layerscope.bench([net], (1, 2, 4), **{**QUICK, "runs": 50}).runs[0]
    assert (run.error, run.notes) == (None, ())
    assert len(builds) < 10


@pytest.mark.parametrize(
    "draw", [lambda: int(torch.randint(1, 999, ())), lambda: random.randint(1, 999)]
)
def test_a_random_length_is_the_same_when_counted_and_timed(draw):
    def body(self, x):
        noisy = x + torch.randn_like(x)
        return self.layer(noisy.expand(draw(), 4))

    report = layerscope.profile(Net(body, layer=nn.Linear(4, 4)), (1, 4), **QUICK)
    assert [k.macs for k in report.runs[0].kernels if k.kind == "matmul"] == [report.totals.macs]


def test_a_gradient_in_forward_is_timed():
    def body(self, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(self.layer(x).tanh().sum(), x)[0]

    run = layerscope.profile(Net(body, layer=nn.Linear(4, 8)), (2, 4), **QUICK).runs[0]
    assert sum(kernel.macs for kernel in run.kernels) == 2 * 2 * 4 * 8
