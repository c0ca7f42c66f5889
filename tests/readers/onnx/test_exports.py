"""Files from both of PyTorch's exporters, against what PyTorch itself ran."""

import warnings
from collections import Counter

import numpy as np
import pytest

from tests.readers.onnx.build import assert_shapes_are_real, counted

torch = pytest.importorskip("torch")
models = pytest.importorskip("torchvision.models")
nn = torch.nn

both_exporters = pytest.mark.parametrize("dynamo", [False, True], ids=["legacy", "dynamo"])


def exported(net, args, folder, dynamo, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = folder / "net.onnx"
        torch.onnx.export(net.eval(), args, path, dynamo=dynamo, verbose=False, **options)
    return path


def macs_by_hooks(net, x):
    """Each module's MACs from its own settings and the shapes that it meets."""
    macs = Counter()

    def charge(path):
        def hook(module, inputs, output):
            if isinstance(module, nn.MultiheadAttention):
                batch, length, width = inputs[0].shape
                macs[path] += batch * length * width * (4 * width + 2 * length)
            elif isinstance(module, nn.Conv2d | nn.Linear):
                macs[path] += output.numel() * module.weight[0].numel()

        return hook

    hooks = [module.register_forward_hook(charge(path)) for path, module in net.named_modules()]
    net.eval()(x)
    for hook in hooks:
        hook.remove()
    return macs


def macs_by_path(result):
    return {layer.path: layer.own_macs for layer in result.layers if layer.own_macs}


@both_exporters
def test_resnet18(tmp_path, dynamo):
    net, x = models.resnet18(), torch.zeros(1, 3, 224, 224)
    result = counted(exported(net, (x,), tmp_path, dynamo))
    assert (result.totals.macs, result.totals.peak_activation_bytes) == (1_814_073_344, 6_422_528)
    assert result.uncounted == ()
    assert macs_by_path(result) == macs_by_hooks(net, x)
    layers = {layer.path: layer for layer in result.layers}
    assert [path for path in layers if layers[path].depth == 1] == [
        name for name, _ in net.named_children() if name != "bn1"
    ]
    conv1, relu = layers["conv1"], layers["layer1.0.relu"]
    assert (conv1.output_shapes, conv1.settings) == (((1, 64, 112, 112),), "k7x7 s2")
    assert (relu.calls, relu.output_shapes) == (2, ((1, 64, 56, 56),))
    if dynamo:
        assert (conv1.type, layers["layer1.0"].type) == ("Conv2d", "BasicBlock")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.act = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU()

    def forward(self, x):
        return self.act(self.bn(self.conv(x))) + x


class Awkward(nn.Module):
    """Shared blocks, containers that are never called, look-alike names and equal weights."""

    def __init__(self):
        super().__init__()
        self.shared, self.zero1, self.zero2 = Block(), Block(), Block()
        self.list = nn.ModuleList([nn.Sequential(Block(), nn.Sequential(nn.Conv2d(3, 3, 1)))])
        self.dict = nn.ModuleDict({"a": nn.Conv2d(3, 3, 1), "a_1": nn.Conv2d(3, 3, 1)})
        self.chain = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
        self.头 = nn.Linear(8, 1)
        for conv in (self.zero1.conv, self.zero2.conv, self.chain[0]):
            nn.init.zeros_(conv.weight)
            nn.init.zeros_(conv.bias)

    def forward(self, x):
        x = self.list[0](self.list[0](self.shared(self.shared(x))))
        x = self.dict["a_1"](self.dict["a"](x))
        return self.头(self.chain(self.zero2(self.zero1(x))))


@both_exporters
@pytest.mark.parametrize(
    "build",
    [models.mobilenet_v3_small, lambda: models.VisionTransformer(8, 4, 2, 2, 16, 32), Awkward],
    ids=["mobilenet_v3", "vit", "awkward"],
)
def test_every_product_has_the_path_that_it_has_in_pytorch(tmp_path, build, dynamo):
    net, x = build(), torch.zeros(2, 3, 8, 8)
    path = exported(net, (x,), tmp_path, dynamo)
    result = counted(path)
    assert (macs_by_path(result), result.uncounted) == (macs_by_hooks(net, x), ())
    assert_shapes_are_real(path)


def random_network(random):
    layers, channels = [], 3
    for _ in range(random.integers(1, 5)):
        groups = int(random.choice([1, channels]))
        kernel, stride, dilation, factor = map(int, random.integers(1, [4, 3, 3, 3]))
        kind = nn.ConvTranspose2d if random.random() < 0.3 else nn.Conv2d
        settings = {"groups": groups, "dilation": dilation, "padding": kernel // 2}
        layers.append(kind(channels, channels * factor, kernel, stride, **settings))
        channels *= factor
        extras = [nn.BatchNorm2d(channels), nn.GELU(), nn.Upsample(scale_factor=1.5), nn.Mish()]
        extras += [
            nn.MaxPool2d(2, ceil_mode=True),
            nn.ReflectionPad2d(1),
            nn.GroupNorm(1, channels),
        ]
        layers.append(extras[random.integers(len(extras))])
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 5))


@pytest.mark.parametrize("seed", range(12))
def test_random_networks_have_the_macs_that_pytorch_counts(tmp_path, seed):
    from torch.utils.flop_counter import FlopCounterMode

    net, x = random_network(np.random.default_rng(seed)).eval(), torch.zeros(2, 3, 70, 61)
    with FlopCounterMode(display=False) as counter:
        net(x)
    free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n", 2: "h", 3: "w"}}}
    path = exported(net, (torch.zeros(1, 3, 64, 64),), tmp_path, False, **free)
    result = counted(path, x.shape)
    assert (2 * result.totals.macs, result.uncounted) == (counter.get_total_flops(), ())
    assert_shapes_are_real(path, x.shape)


class Decoder(nn.Module):
    """One attention layer of width 16 with two heads, and a vocabulary of 50."""

    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(50, 16), nn.Linear(16, 48), nn.Linear(16, 50)

    def forward(self, ids, mask, past_key, past_value):
        q, k, v = self.qkv(self.embed(ids)).unflatten(2, (6, 8)).transpose(1, 2).chunk(3, 1)
        k, v = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
        scores = (q @ k.transpose(2, 3) * mask[:, None, None]).softmax(-1)
        return self.head((scores @ v).transpose(1, 2).flatten(2)), k, v


def test_a_decoder_gives_its_cache_and_one_step(tmp_path):
    names = ["input_ids", "attention_mask", "past_key_values.0.key", "past_key_values.0.value"]
    axes = [{1: "sequence"}, {1: "past + sequence"}, {2: "past"}, {2: "past"}]
    past = torch.zeros(1, 2, 2, 8)
    path = exported(
        Decoder(),
        (torch.zeros(1, 3, dtype=torch.long), torch.ones(1, 5), past, past.clone()),
        tmp_path,
        False,
        input_names=names,
        output_names=["logits", "present.0.key", "present.0.value"],
        dynamic_axes={name: {0: "batch", **one} for name, one in zip(names, axes, strict=True)},
    )
    result, per_token = counted(path, "input_ids=2x10"), 16 * 48 + 16 * 50
    assert result.totals.macs == 20 * (per_token + 2 * 10 * 16)
    assert (result.decoding.context, result.decoding.kv_cache_bytes) == (10, 2 * 20 * 16 * 4)
    assert result.decoding.step_macs == 2 * (per_token + 2 * 11 * 16)
    assert_shapes_are_real(path, "input_ids=2x10")
