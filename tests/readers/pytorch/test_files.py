import argparse
import io
import re
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import layerscope
from layerscope import LayerscopeError, _readers
from layerscope._request import Source, parse_inputs

SHAPE = (2, 4, 6, 6)
MACS = 2 * (2 * 36 * 9 * 4 * 4 + 144 * 5)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()

    def forward(self, x):
        return x + self.act(self.norm(self.conv(x)))


class Small(nn.Module):
    def __init__(self, classes=5):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(144, classes)

    def forward(self, image):
        return self.head(self.block(self.block(image)).flatten(1))


def save_export(model, path):
    dynamic = ({0: torch.export.Dim("batch")},)
    torch.export.save(
        torch.export.export(model, (torch.randn(SHAPE),), dynamic_shapes=dynamic), path
    )


WRITERS = {
    "scripted": lambda model, path: torch.jit.script(model).save(path),
    "traced": lambda model, path: torch.jit.trace(model, torch.randn(SHAPE)).save(path),
    "mobile": lambda model, path: torch.jit.script(model)._save_for_lite_interpreter(str(path)),
    "exported": save_export,
    "pickled": torch.save,
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name, write in WRITERS.items():
        write(Small().eval(), folder / f"{name}.pt2")  # a file is known by its content
    return {name: folder / f"{name}.pt2" for name in WRITERS}


def tree(report):
    return [
        (one.path, one.type, one.calls, one.params, one.macs, one.flops, one.output_shapes)
        for one in report.layers
    ]


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_has_the_layers_of_its_module(files, kind, shapes_only):
    report = layerscope.summary(files[kind], SHAPE, trust=kind == "pickled")
    original = layerscope.summary(Small(), SHAPE)
    assert report.totals.macs == MACS
    assert report.totals == original.totals
    assert tree(report) == tree(original)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_loaded_to_run_does_run(files, kind):
    source = Source(files[kind], parse_inputs(SHAPE), trust=True, batch=3)
    loaded = _readers.load(source, run=True)
    assert loaded.path == files[kind]
    assert loaded.module(*loaded.args, **loaded.kwargs).shape == (3, 5)
    assert _readers.feeds(loaded)["image"].shape == (3, 4, 6, 6)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_rejected_shape_in_a_file(files, kind):
    with pytest.raises(LayerscopeError, match=r"2x3x6x6.*--input") as refusal:
        layerscope.summary(files[kind], (2, 3, 6, 6), trust=True)
    assert "\n" not in str(refusal.value)
    assert kind == "exported" or re.search(r"block.conv \(Conv2d\).*4 channels", str(refusal.value))


@pytest.mark.parametrize("kind", WRITERS)
def test_training_a_file(files, kind):
    training = layerscope.summary(files[kind], SHAPE, train=True, trust=True).models[0].training
    assert training.backward_macs == 2 * MACS - 2 * 36 * 9 * 4 * 4


@pytest.mark.parametrize("kind", WRITERS)
def test_a_truncated_file(files, kind, tmp_path):
    (tmp_path / "cut").write_bytes(files[kind].read_bytes()[:2000])
    with pytest.raises(LayerscopeError, match="again"):
        layerscope.summary(tmp_path / "cut", SHAPE)


def test_an_export_knows_its_inputs_and_a_script_does_not(files):
    assert layerscope.summary(files["exported"]).totals.macs == MACS
    assert layerscope.summary(files["exported"], "image=4x4x6x6").totals.macs == 2 * MACS
    with pytest.raises(LayerscopeError, match=r"image.*--input"):
        layerscope.summary(files["scripted"])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 4), nn.Linear(4, 10, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, *, scale):
        with torch.no_grad():
            fixed = self.head(scale["by"])
        return {"logits": self.head(self.embed(ids)) * fixed}


def test_an_export_with_keywords_and_tied_weights(tmp_path):
    call = (torch.ones(1, 3, dtype=torch.long),), {"scale": {"by": torch.ones(4)}}
    program = torch.export.export(Tied(), *call)
    torch.export.save(program, tmp_path / "tied.pt2")
    for model in (program, program.run_decompositions(), tmp_path / "tied.pt2"):
        report = layerscope.summary(model)
        assert (report.totals.params, report.totals.macs) == (40, 4 * 40)
    assert [(layer.path, layer.macs) for layer in report.layers[1:]] == [
        ("head", 160),
        ("embed", 0),
    ]


class Touches:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def rewritten(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return target


def test_nothing_in_a_file_runs_without_trust(files, tmp_path):
    sign, pickled = tmp_path / "ran", io.BytesIO()
    torch.save({"state_dict": Touches(sign)}, pickled)
    (tmp_path / "model.pt").write_bytes(pickled.getvalue())
    code = f"open('{sign}', 'w') and Symbol(".encode()
    changes = [
        lambda name, content: pickled.getvalue() if "sample_inputs" in name else content,
        lambda name, content: content.replace(b"Symbol(", code),
        lambda name, content: content.replace(b'"use_pickle": false', b'"use_pickle": true'),
    ]
    exports = [
        rewritten(files["exported"], tmp_path / f"{n}.pt2", c) for n, c in enumerate(changes)
    ]
    for model in (tmp_path / "model.pt", files["pickled"], *exports):
        with pytest.raises(LayerscopeError, match="--trust"):
            layerscope.summary(model, SHAPE)
    with pytest.raises(LayerscopeError, match="--trust"):
        layerscope.summary(Small(), SHAPE, checkpoint=tmp_path / "model.pt")
    assert not sign.exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_bare_state_dict_points_to_checkpoint(tmp_path, zipped):
    torch.save(Small().state_dict(), tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(LayerscopeError, match="--checkpoint"):
        layerscope.summary(tmp_path / "w.pt", SHAPE)


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


CHECKPOINTS = {
    "plain": torch.save,
    "safetensors": safetensors.torch.save_file,
    "parallel": lambda state, path: torch.save(prefixed("module.", state), path),
    "compiled": lambda state, path: torch.save(prefixed("_orig_mod.", state), path),
    "lightning": lambda state, path: torch.save({"state_dict": prefixed("model.", state)}, path),
    "wrapped twice": lambda state, path: torch.save(prefixed("model.net.", state), path),
    "nested": lambda state, path: torch.save(
        {"loss": torch.ones(()), "options": argparse.Namespace(), "best": {"net": state}}, path
    ),
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_goes_into_a_copy(tmp_path, kind):
    trained, mine = Small(), Small()
    before = mine.head.weight.clone()
    CHECKPOINTS[kind](trained.state_dict(), tmp_path / "w")
    loaded = _readers.load(Source(mine, parse_inputs(SHAPE), checkpoint=tmp_path / "w"), run=True)
    assert torch.equal(loaded.module.head.weight, trained.head.weight)
    assert torch.equal(mine.head.weight, before)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: Small(7).state_dict(), r"head.weight is \(7, 144\) and not \(5, 144\)"),
        (lambda: Block().state_dict(), r"missing \(block.conv.weight"),
        (lambda: {"epoch": 3}, "holds no weights"),
    ],
)
def test_a_checkpoint_that_does_not_fit(tmp_path, content, message):
    torch.save(content(), tmp_path / "w.pt")
    with pytest.raises(LayerscopeError, match=message):
        layerscope.summary(Small(), SHAPE, checkpoint=tmp_path / "w.pt")


@pytest.mark.parametrize("content", [b"", b"hello, this is text", b"\x10\0\0\0\0\0\0\0{cut"])
def test_a_foreign_checkpoint(tmp_path, content):
    (tmp_path / "w").write_bytes(content)
    with pytest.raises(LayerscopeError, match="again"):
        layerscope.summary(Small(), SHAPE, checkpoint=tmp_path / "w")
