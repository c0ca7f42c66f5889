"""Weights in other forms, work that no operator shows, and forward passes with extra needs."""

import ctypes
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import layerscope
from layerscope import LayerscopeError
from tests.readers.pytorch.cases import Net

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("convert", "stored"),
    [
        (torch.Tensor.to_sparse, 50 * (4 + 2 * 8)),
        (torch.Tensor.to_sparse_csr, 50 * (4 + 8) + 51 * 8),
        (torch.Tensor.to_sparse_csc, 50 * (4 + 8) + 51 * 8),
    ],
)
def test_a_sparse_tensor_takes_the_bytes_of_its_values_and_indices(convert, stored):
    net = Net(lambda self, x: self.graph @ x, graph=nn.Buffer(convert(torch.eye(50))))
    totals = layerscope.summary(net, (50, 4), weights=True).totals
    assert (totals.macs, totals.weight_bytes, totals.bytes_read) == (200, stored, stored + 800)
    given = layerscope.summary(Net(lambda _, a, x: a @ x), args=(net.graph, torch.ones(50, 4)))
    assert given.totals.peak_activation_bytes == stored + 2 * 800


def test_mkldnn_weights_are_parameters():
    from torch.utils.mkldnn import to_mkldnn

    layers = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Conv2d(8, 4, 1)
    layers[1].bias.data += 1
    inner = to_mkldnn(nn.Sequential(*layers).eval())
    net = Net(lambda self, x: self.inner(x.to_mkldnn()).to_dense(), inner=inner)
    report = layerscope.summary(net, (1, 3, 6, 6), weights=True)
    assert (report.totals.params, report.totals.macs) == (216 + 16 + 36, 16 * (216 + 32))
    assert not report.uncounted


def _materialize(net, x):
    if nn.parameter.is_lazy(net.weight):
        net.weight.materialize((8, x.shape[-1]))


def _assign(net, x):
    if net.weight is None:
        net.weight = nn.Parameter(torch.randn(8, x.shape[-1]))


def _resize(net, x):
    if not net.weight.numel():
        net.weight.data = torch.randn(8, x.shape[-1])


@pytest.mark.parametrize("in_hook", [True, False])
@pytest.mark.parametrize(
    ("start", "size"),
    [
        (nn.parameter.UninitializedParameter, _materialize),
        (lambda: None, _assign),
        (lambda: nn.Parameter(torch.empty(0)), _resize),
    ],
)
def test_a_weight_that_the_first_call_makes_is_counted(start, size, in_hook):
    net = Net(lambda self, x: size(self, x) or x @ self.weight.T, weight=start())
    if in_hook:
        net.register_forward_pre_hook(lambda module, args: size(module, *args))
    before = net.weight
    report = layerscope.summary(net, args=(torch.ones(100, 16),))
    assert (report.totals.params, report.totals.macs) == (128, 12_800)
    assert not report.models[0].warnings
    assert net.weight is before
    assert before is None or nn.parameter.is_lazy(before) or not before.numel()


def test_a_layer_that_the_first_call_makes_is_counted():
    def body(self, x):
        if not hasattr(self, "head"):
            self.head = nn.Linear(x.shape[-1], 3)
        return self.head(x)

    net = Net(body)
    head = layerscope.summary(net, (2, 5, 4)).layers[1]
    assert (head.path, head.params, head.macs, head.calls) == ("head", 15, 120, 1)
    assert not hasattr(net, "head")


def _through_pointers(x):
    y = torch.zeros_like(x)
    ctypes.memmove(y.data_ptr(), x.data_ptr(), x.nbytes)
    return y


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: torch.from_numpy(x.numpy().cumsum(1)),
        lambda x: torch.as_tensor(np.asarray(x) * 2),
        lambda x: torch.tensor([sorted(row) for row in x.tolist()]),
        _through_pointers,
    ],
)
def test_work_outside_torch_fails_strict_and_budgets(kernel, hooked):
    net = nn.Sequential(nn.Linear(8, 8), Net(lambda _, x: kernel(x)), nn.Linear(8, 8))
    if hooked:  # then there is no shape-only run
        net.register_forward_hook(lambda *args: None)
    report = layerscope.summary(net, (4, 8), strict=True, budget="macs=1G")
    assert report.totals.macs == 512
    assert [check.passed for check in report.checks] == [False, False]
    assert [layer.path for layer in report.layers if layer.uncounted] == ["", "1"]


def test_a_result_that_no_operator_wrote_is_work_outside_torch():
    """That is all that a real run shows of a C++ extension."""

    def count(kernel):
        net = Net(lambda _, x: kernel(x) + x if x.abs().sum() >= 0 else x)
        return len(layerscope.summary(net, (1, 2, 4)).uncounted)

    assert count(torch.empty_like) == 1
    assert count(lambda x: torch.empty_like(x).normal_()) == 0
    assert count(lambda x: torch.tanh(x, out=torch.empty_like(x))) == 0
    assert count(lambda x: x.sum().numpy().item()) == 0


def _by_grad(energy, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(energy(x).sum(), x)[0]


def _by_backward(energy, x):
    x = x.detach().requires_grad_()
    energy(x).sum().backward(inputs=[x, energy[2].bias])
    return x.grad


@pytest.mark.parametrize(
    "forces",
    [
        _by_grad,
        _by_backward,
        torch.enable_grad()(_by_backward),
        lambda energy, x: torch.func.grad(lambda x: energy(x).sum())(x),
    ],
)
def test_a_gradient_in_forward_is_counted(forces):
    energy = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
    report = layerscope.summary(Net(lambda self, x: forces(self.energy, x), energy=energy), (10, 3))
    assert report.totals.macs == 2 * 10 * (3 * 16 + 16)
    assert not report.uncounted
    assert all(weight.grad is None for weight in energy.parameters())


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("wrap", [Tagged, lambda x: x.as_subclass(Tagged)])
def test_a_tensor_subclass_costs_nothing(wrap):
    def totals(change):
        net = Net(lambda self, x: self.b(change(self.a(x)).relu()), a=nn.Linear(4, 8))
        net.b = nn.Linear(8, 2)
        return layerscope.summary(net, (1, 5, 4)).totals

    assert totals(wrap) == totals(lambda x: x)
    assert "__new__" not in vars(torch.Tensor)


def test_the_input_is_real_or_complex_as_the_model_needs():
    modes = nn.Parameter(torch.randn(5, 3, dtype=torch.cfloat))
    spectral = Net(lambda self, x: torch.fft.rfft(x) @ self.modes, modes=modes)
    direct = Net(lambda self, x: x @ self.modes, modes=modes)
    mixed = Net(lambda self, x: self.out((x @ self.modes).abs()), modes=modes, out=nn.Linear(3, 1))
    rows = ((spectral, 8, "float32", 30), (direct, 5, "complex64", 30), (mixed, 5, "complex64", 36))
    for net, width, dtype, macs in rows:
        model = layerscope.summary(net, (1, 2, width)).models[0]
        assert (model.inputs[0].dtype, model.totals.macs) == (dtype, macs)


def _raise(error):
    raise error


@pytest.mark.parametrize(
    ("body", "blames_input"),
    [
        (lambda self, x: self.layer(x.flatten()), True),
        (lambda self, x: x.view(7, 7), True),
        (lambda self, x: x.items(), True),
        (lambda self, x: _raise(ValueError("expected 4 axes")), True),
        (lambda self, x: self.missing(x), False),
        (lambda self, x: __import__("not_installed"), False),
        (lambda self, x: self.layer.weight @ self.layer.weight, False),
        (lambda self, x: _raise(RuntimeError("call setup() first")), False),
        (lambda self, x: _raise(NotImplementedError()), False),
    ],
)
def test_an_error_blames_the_input_only_if_it_can_be_the_cause(body, blames_input):
    with pytest.raises(LayerscopeError) as caught:
        layerscope.summary(Net(body, layer=nn.Linear(4, 2)), (1, 2, 4))
    assert ("--input" in str(caught.value)) == blames_input
    assert ("test_unusual_models.py, line" in str(caught.value)) != blames_input


def test_layers_nest_up_to_the_stated_limit():
    net = nn.Linear(2, 2)
    for _ in range(200):
        net = nn.Sequential(net)
    report = layerscope.summary(net, (1, 2))
    assert (report.totals.macs, report.layers[-1].depth) == (4, 200)
    assert report.to_dict() and str(report)
    with pytest.raises(LayerscopeError, match="more than 200 deep"):
        layerscope.summary(nn.Sequential(net), (1, 2))


def test_each_damaged_member_of_a_script_is_refused(tmp_path):
    whole, damaged = tmp_path / "whole.pt", tmp_path / "damaged.pt"
    torch.jit.script(nn.Linear(4, 4)).save(whole)
    with zipfile.ZipFile(whole) as archive:
        members = {member: archive.read(member) for member in archive.infolist()}
    flipped = bytearray(whole.read_bytes())
    flipped[
        flipped.index(max((v for k, v in members.items() if "/data/" in k.filename), key=len))
    ] ^= 1
    damaged.write_bytes(flipped)
    with pytest.raises(LayerscopeError, match="is damaged"):
        layerscope.summary(damaged, (1, 4))
    for cut in (m for m in members if m.filename.endswith(("data.pkl", "constants.pkl"))):
        with zipfile.ZipFile(damaged, "w") as archive:
            for member, content in members.items():
                archive.writestr(member.filename, b"\x80\x02R." if member is cut else content)
        with pytest.raises(LayerscopeError, match="as TorchScript"):
            layerscope.summary(damaged, (1, 4))


def _in_autocast(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        return self.layers(x)


@pytest.mark.parametrize("body", [lambda self, x: self.layers(x), _in_autocast])
def test_common_layers_give_the_operators_of_a_real_run(body):
    layers = nn.Sequential(
        nn.Conv2d(4, 8, 3, stride=2, padding=(1, 0), groups=2),
        nn.BatchNorm2d(8),
        nn.Hardswish(inplace=True),
        nn.Conv2d(8, 8, 3, padding="same", bias=False),
        nn.BatchNorm2d(8, affine=False),
        nn.SiLU(),
        nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(8, track_running_stats=False),
        nn.ReLU(inplace=True),
        nn.Hardsigmoid(),
    )
    net = Net(body, layers=layers)
    by_shapes = layerscope.summary(net, (2, 4, 9, 9)).models[0]
    net.register_forward_hook(lambda *args: None)
    assert by_shapes == layerscope.summary(net, (2, 4, 9, 9)).models[0]


def test_a_batch_norm_of_another_width_is_refused():
    with pytest.raises(LayerscopeError, match="should contain 4 elements"):
        layerscope.summary(nn.BatchNorm2d(8), (1, 4, 2, 2))
