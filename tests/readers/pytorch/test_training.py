import pytest
import torch
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerscope
from tests.readers.pytorch.cases import Net


def measured_bytes(model, x):
    weights = {t.untyped_storage().data_ptr() for t in model.state_dict().values()}
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model.train()(x)
    return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)


def small_vit(**options):
    return torchvision.models.VisionTransformer(64, 8, 2, 4, 64, 128, **options)


@pytest.mark.parametrize(
    "build", [torchvision.models.resnet18, small_vit, lambda: small_vit(attention_dropout=0.1)]
)
def test_saved_activations_and_backward_macs(build, shapes_only):
    model, x = build(), torch.randn(2, 3, 64, 64)
    report = layerscope.summary(model, x, train=True)
    training = report.models[0].training
    assert training.saved_activation_bytes == pytest.approx(measured_bytes(model, x), rel=0.001)
    stem = next(op.macs for op in report.models[0].operators if op.macs)
    assert training.backward_macs == 2 * report.totals.macs - stem  # the image needs no gradient
    assert training.gradient_bytes == 4 * report.totals.params
    assert training.optimizer_bytes["adam"] == 8 * report.totals.params
    assert not report.uncounted


def backward_macs(model, shape):
    report = layerscope.summary(model, shape, train=True)
    assert not report.uncounted
    return report.models[0].training.backward_macs


def test_frozen_layers_need_no_weight_gradient():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 5), nn.Linear(5, 7))
    model[0].requires_grad_(False)
    model[2].requires_grad_(False)
    assert backward_macs(model, (1, 2)) == 3 * 5 + 5 * 7
    assert backward_macs(model.requires_grad_(False), (1, 2)) == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_runs_the_forward_again(reentrant):
    def body(s, x):
        return checkpoint(s.b, s.a(x), use_reentrant=reentrant)

    model = Net(body, a=nn.Linear(2, 3), b=nn.Sequential(nn.Linear(3, 5), nn.Tanh()))
    assert backward_macs(model, (1, 2)) == 2 * 3 + 3 * (3 * 5)


def test_transposed_and_grouped_convolutions():
    model = nn.Sequential(nn.Conv1d(4, 4, 3, groups=2), nn.ConvTranspose1d(4, 6, 2, 2, groups=2))
    assert backward_macs(model, (1, 4, 10)) == 8 * 3 * 2 * 4 + 2 * (8 * 2 * 4 * 3)


@pytest.mark.parametrize(("cls", "gates"), [(nn.LSTM, 4), (nn.GRU, 3)])
def test_recurrent_layers(cls, gates):
    """Kernels differ in whether they work out the gradient of the first hidden state."""
    both_weights_and_the_state = 50 * gates * 16 * (8 + 2 * 16)
    assert backward_macs(cls(8, 16), (50, 1, 8)) == pytest.approx(
        both_weights_and_the_state, rel=0.01
    )


def test_a_model_on_the_meta_device(shapes_only):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(9, 2**16), nn.Linear(2**16, 2**18))
    assert backward_macs(model, (1, 3)) == 2 * 3 * 2**34


def test_a_parameter_that_no_layer_holds_gets_no_gradient():
    stray = nn.Linear(3, 5)
    assert backward_macs(Net(lambda s, x: stray(s.f(x)), f=nn.Linear(2, 3)), (1, 2)) == 6 + 2 * 15
    assert stray.weight.grad is None
