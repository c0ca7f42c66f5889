import contextlib
import copy
import functools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import layerscope
from layerscope import LayerscopeError
from layerscope._readers.pytorch.state import preserve_state


class Restless(nn.Module):
    """Changes all that it can reach."""

    def __init__(self, reads_values=False, fails=False):
        super().__init__()
        self.f, self.norm, self.frozen = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout().eval()
        self.register_buffer("steps", torch.zeros(()))
        self.register_buffer("total", torch.zeros(4))
        self.memory, self.history = types.SimpleNamespace(last=None), {"seen": []}
        self.reads_values, self.fails = reads_values, fails

    def forward(self, x):
        y = self.frozen(self.norm(self.f(x.mul_(2)))) + torch.rand(4) + random.random()
        self.steps += 1
        self.total += y.detach().sum(0)
        self.f.weight.data.clamp_(-0.01, 0.01)
        self.f.bias.data = self.f.bias.data + np.random.rand()
        self.norm.bias.requires_grad_(False)
        self.f.register_forward_hook(lambda *_: None)
        self.cached = self.memory.last = y
        self.history["seen"].append(y)
        torch.backends.cudnn.benchmark = True
        if self.reads_values:
            y.sum().item()
        if self.fails:
            raise ValueError("no")
        return y


def fingerprint(model, x):
    return copy.deepcopy(
        [
            {name: tensor.tolist() for name, tensor in model.state_dict().items()},
            [(p.requires_grad, p.grad, id(p), type(p)) for p in model.parameters()],
            [(m.training, sorted(vars(m)), len(m._forward_hooks)) for m in model.modules()],
            (model.memory.last, model.history, x.tolist(), type(model.total)),
            (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
            (torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled()),
            torch.backends.cudnn.benchmark,
        ]
    )


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("reads_values", [False, True])
def test_summary_leaves_the_model_as_it_was(reads_values, fails, train):
    model, x = Restless(reads_values, fails), torch.randn(3, 4)
    before = fingerprint(model, x)
    with pytest.raises(LayerscopeError) if fails else contextlib.nullcontext():
        layerscope.summary(model, x, train=train)
    assert fingerprint(model, x) == before


@pytest.mark.parametrize("train", [False, True])
def test_preserved_sets_the_mode_and_undoes_a_failed_call(train):
    model, x = Restless(fails=True), torch.randn(3, 4)
    before = fingerprint(model, x)
    with pytest.raises(ValueError, match="no"), preserve_state(model, train=train):
        assert {module.training for module in model.modules()} == {train}
        model(x.clone())
    assert fingerprint(model, x) == before


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("train", [False, True])
def test_observers_keep_their_empty_ranges(train):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 1))
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig()
    model = torch.ao.quantization.prepare_qat(model)
    before = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    layerscope.summary(model, (1, 3, 8, 8), train=train)
    assert {name: tensor.tolist() for name, tensor in model.state_dict().items()} == before


def test_a_lazy_layer_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    for width in (5, 7):
        totals = layerscope.summary(model, (2, width)).totals
        assert totals.params == 3 * width + 3 + 6
        assert totals.bytes_read is not None
    assert type(model[0]) is nn.LazyLinear
    assert model(torch.ones(2, 9)).shape == (2, 3)


def test_a_pruned_layer_keeps_its_real_weight():
    layer = prune.l1_unstructured(nn.Linear(400, 400), "weight", 0.5)
    weight = layer.weight
    report = layerscope.summary(nn.Sequential(layer), (1, 400))
    assert layer.weight is weight
    assert {op.path for op in report.models[0].operators} == {"0"}


def test_a_script_keeps_its_flag_and_statistics():
    model = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    weights = list(model.parameters())
    for train in (False, True):
        layerscope.summary(model, (3, 4), train=train)
    assert model.training
    assert all(a is b and a.grad is None for a, b in zip(model.parameters(), weights, strict=True))
    assert not any(
        model.state_dict()[f"1.{k}"].any() for k in ("running_mean", "num_batches_tracked")
    )


def test_weights_merged_by_eval_are_unmerged():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += -1 if mode else 1
            return super().train(mode)

    model = nn.Sequential(Merging(2, 2))
    before = model[0].weight.clone()
    layerscope.summary(model, (1, 2))
    assert torch.equal(model[0].weight, before)


def test_the_users_hook_sees_real_values_once():
    model, seen, x = nn.Sequential(nn.Linear(4, 4)), [], torch.randn(1, 4)
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(output))
    layerscope.summary(model, x)
    assert len(seen) == 1
    assert torch.equal(seen[0], model(x))


def test_a_cache_outside_the_model_gets_real_values():
    @functools.cache
    def table(size):
        return torch.arange(size)[:, None].float() @ torch.ones(1, size)

    class Cached(nn.Linear):
        def forward(self, x):
            return super().forward(x) + table(4)

    layerscope.summary(Cached(4, 4), (4, 4))
    assert table(4)[3].tolist() == [3, 3, 3, 3]


def test_nothing_is_printed(capfd):
    class Chatty(nn.Identity):
        def forward(self, x):
            print(x)
            return nn.functional.softmax(x)  # warns of its missing dim

    layerscope.summary(Chatty(), (1, 4))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("train", [False, True])
def test_the_callers_grad_mode_makes_no_difference(mode, train):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    expected = layerscope.summary(model, (2, 4), train=train).models
    with mode():
        assert layerscope.summary(model, torch.ones(2, 4), train=train).models == expected
