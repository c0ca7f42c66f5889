import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import layerscope
from layerscope import LayerscopeError
from layerscope._analysis import cost
from tests.readers.pytorch.cases import CASES, Net


def layers_of(model, shape):
    return {layer.path: layer for layer in layerscope.summary(model, shape).layers}


def test_work_is_charged_to_the_layer_that_ran_it():
    def body(s, x):
        return s.attn(x, x, x)[0] + s.f.forward(s.f(x)) @ s.w

    parts = {"attn": nn.MultiheadAttention(4, 2), "f": nn.Linear(4, 4), "spare": nn.Linear(4, 4)}
    layers = layers_of(Net(body, w=nn.Parameter(torch.ones(4, 4)), **parts), (3, 4))
    assert layers[""].own_macs == 3 * 16
    assert (layers["f"].calls, layers["f"].macs, layers["f"].params) == (2, 2 * 3 * 16, 20)
    assert layers["attn"].own_macs == 4 * 3 * 16 + 2 * 3 * 3 * 4
    assert (layers["attn.out_proj"].macs, layers["attn.out_proj"].params) == (0, 20)
    assert (layers["spare"].calls, layers["spare"].params) == (0, 20)


def test_compiling_changes_no_name():
    inner = nn.Sequential(nn.Linear(4, 4))
    model = torch.compile(nn.Sequential(torch.compile(inner, backend="eager")), backend="eager")
    layers = layers_of(model, (1, 4))
    assert [(path, layer.type) for path, layer in layers.items()] == [
        ("", "Sequential"),
        ("0", "Sequential"),
        ("0.0", "Linear"),
    ]


def test_a_quantised_layer_holds_its_packed_weights():
    model, args, _ = CASES["quantized_dynamic_linear"]()
    found = layerscope.summary(model, args=args, weights=True).models[0]
    assert [layer.path for layer in found.layers] == ["", "0", "1", "2"]
    assert found.weight_bytes_by_dtype == {"int8": 2 * 128 * 128, "float32": 2 * 128 * 4}
    assert (found.totals.trainable_params, found.totals.buffers) == (0, 0)
    assert found.weights[0].values.max == pytest.approx(128**-0.5, rel=0.02)


def test_a_quantised_tensor_subclass():
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(64, 32, bias=False))
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    totals = layerscope.summary(model, (3, 64), weights=True).totals
    assert (totals.params, totals.macs) == (64 * 32, 3 * 64 * 32)
    assert 64 * 32 <= totals.weight_bytes < 2 * 64 * 32


def test_weight_values():
    layer = nn.Linear(2, 2, bias=False).bfloat16()
    layer.weight.data = torch.tensor([[0, -2], [5, float("nan")]]).bfloat16()
    values = layerscope.summary(layer, (1, 2), weights=True).models[0].weights[0].values
    assert (values.min, values.max, values.zeros, values.nans) == (-2, 5, 0.25, 1)


@pytest.mark.parametrize(
    ("body", "tensors"),
    [
        (lambda s, x: x.view(-1).relu_().view_as(x).detach()[:], 1),
        (lambda s, x: x.relu().relu().relu(), 2),
        (lambda s, x: x + x.relu().relu(), 3),
        (lambda s, x: x.transpose(1, 2).reshape(-1), 2),
        (lambda s, x: F.max_pool1d(x, 1), 2),
        (lambda s, x: F.max_pool1d(x, 1, return_indices=True), 4),
        (lambda s, x: (x.chunk(2, 1)[0], x.relu().relu()), 3),
    ],
)
def test_peak_activations(body, tensors):
    assert layerscope.summary(Net(body), (1, 4, 8)).totals.peak_activation_bytes == tensors * 128


@pytest.mark.parametrize(
    ("layer", "flops"),
    [
        (nn.Conv2d(4, 2, 1), 128 * (2 * 4 + 1)),
        (nn.BatchNorm2d(4), 256 * 2),
        (nn.GroupNorm(2, 4), 256 * 7),
        (nn.ReLU6(), 256 * 2),
        (nn.Softmax(1), 256 * 5),
        (nn.AvgPool2d(2), 64 * 4),
        (nn.AdaptiveAvgPool2d(1), 256),
        (nn.Upsample(scale_factor=2), 0),
        (nn.Upsample(scale_factor=2, mode="bilinear"), 1024 * 6),
        (nn.Dropout(), 0),
        (nn.PixelShuffle(2), 0),
        (Net(lambda s, x: torch.fft.rfft2(x)), 4 * 5 * 64 * 6),
    ],
    ids=lambda value: type(value).__name__,
)
def test_flops(layer, flops):
    assert layerscope.summary(layer, (1, 4, 8, 8)).totals.flops == flops


def test_a_module_on_the_meta_device_keeps_its_ties(shapes_only):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(2**20, 2**16), nn.Linear(2**16, 2**20, bias=False))
    model[1].weight = model[0].weight
    totals = layerscope.summary(model, (1, 5)).totals
    assert (totals.params, totals.macs, totals.weight_bytes) == (2**36, 5 * 2**36, 2**38)
    assert model[1].weight is model[0].weight
    assert model[0].weight.is_meta


def branching(width):
    with torch.device("meta"):
        return Net(lambda s, x: s.f(x) if s.f(x).isfinite().all() else x, f=nn.Linear(width, width))


def test_a_meta_module_that_needs_values():
    report = layerscope.summary(branching(4), (1, 4))
    assert report.totals.macs == 2 * 16
    assert "random weights" in report.models[0].warnings[0]
    with pytest.raises(LayerscopeError, match="can't be counted by shapes alone"):
        layerscope.summary(branching(2**21), (1, 2**21))


@torch.library.custom_op("layerscope_tests::mix", mutates_args=())
def mix(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() @ w.detach().numpy())


def test_a_custom_operator_is_uncounted_until_it_has_a_rule(monkeypatch):
    monkeypatch.setattr(cost, "_rules", {})
    model = Net(lambda s, x: s.f(mix(x, s.f.weight)), f=nn.Linear(4, 4))
    report = layerscope.summary(model, (3, 4), strict=True)
    assert [(one.op, one.count) for one in report.uncounted] == [("layerscope_tests.mix", 1)]
    assert report.totals.macs == 3 * 16
    assert not report.checks[0].passed
    layerscope.register_cost("layerscope_tests::mix", lambda ins, outs: outs[0][0] * 16)
    report = layerscope.summary(model, (3, 4))
    assert (report.totals.macs, report.uncounted) == (2 * 3 * 16, [])


def test_an_unplaced_operator_of_torchs_is_not_taken_for_free():
    report = layerscope.summary(Net(lambda s, x: torch.linalg.matrix_exp(x)), (4, 4))
    assert [one.op for one in report.uncounted] == ["aten.linalg_matrix_exp"]


def test_work_outside_torch_is_owned_up_to():
    report = layerscope.summary(Net(lambda s, x: torch.from_numpy(x.numpy() @ x.numpy())), (4, 4))
    assert "not counted" in report.models[0].warnings[0]


def test_work_in_a_thread_outside_any_layer_is_owned_up_to():
    def body(s, x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.mm, x, x).result()

    assert "not counted" in layerscope.summary(Net(body), (4, 4)).models[0].warnings[0]


def test_an_activation_turned_into_a_subclass():
    class Tagged(torch.Tensor):
        pass

    model = Net(lambda s, x: s.f(x.as_subclass(Tagged)), f=nn.Linear(4, 3))
    report = layerscope.summary(model, (2, 4))
    assert (report.totals.macs, report.models[0].warnings) == (2 * 4 * 3, ())


@pytest.mark.parametrize("train", [False, True])
def test_a_distributed_model_talks_to_no_other_rank(monkeypatch, train):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    group = torch.distributed
    group.init_process_group("gloo", store=group.HashStore(), rank=0, world_size=1)
    try:
        model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5))
        report = layerscope.summary(nn.parallel.DistributedDataParallel(model), (3, 4), train=train)
    finally:
        group.destroy_process_group()
    assert (report.totals.macs, report.uncounted) == (3 * 4 * 5, [])


def test_layers_in_a_plain_list_are_owned_up_to():
    model = Net(lambda s, x: s.fs[0](s.fs[0](x)), fs=[nn.Linear(4, 4)])
    report = layerscope.summary(model, (2, 4))
    assert (report.totals.macs, report.totals.params) == (2 * 2 * 4 * 4, 0)
    assert "uses 20 parameters" in report.models[0].warnings[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_ragged_inputs_are_uncounted(layout):
    x = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=layout)
    report = layerscope.summary(nn.Linear(4, 4), args=(x,))
    assert "aten.linear" in [one.op for one in report.uncounted]


@pytest.mark.parametrize("depth", [400, 2000])
def test_layers_nested_too_deep_are_refused(depth):
    model = nn.Linear(2, 2)
    for _ in range(depth):
        model = nn.Sequential(model)
    with pytest.raises(layerscope.LayerscopeError, match="nested more than 200 deep"):
        layerscope.summary(model, (1, 2))


def test_constructor_arguments_may_be_written_as_for_the_flag():
    report = layerscope.summary("torch.nn:Linear", (1, 3), arg=["in_features=3", "out_features=5"])
    assert report.totals.params == 3 * 5 + 5
