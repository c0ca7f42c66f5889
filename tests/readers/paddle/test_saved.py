import json
import shutil
import subprocess
import sys

import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layerscope
from layerscope import LayerscopeError
from layerscope._readers.paddle.nodes import Node, Value
from layerscope._readers.paddle.shapes import RULES
from tests.readers.paddle import nets

forms = pytest.mark.parametrize("suffix", [".json", ".pdmodel"])


def model_of(*args, **options):
    return layerscope.summary(*args, **options).models[0]


@forms
def test_resnet_with_its_free_batch(saved, suffix):
    model = model_of(saved[suffix] / f"resnet{suffix}")
    totals = model.totals
    assert (totals.params, totals.buffers, totals.macs) == (678_794, 1_664, 16_229_888)
    assert totals.trainable_params == 678_794
    assert not model.uncounted and not model.warnings
    assert "taken as 1" in model.notes[0]
    batched = model_of(saved[suffix] / f"resnet{suffix}", (5, 1, 28, 28))
    assert batched.totals.macs == 5 * 16_229_888 and not batched.notes


@forms
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("resnet", (2, 1, 28, 28)),
        ("windows", (2, 4, 13, 18)),
        ("windows", (1, 4, 20, 11)),
        ("moves", (3, 4, 9, 6)),
        ("reader", (2, 3, 16, 50)),
        ("encoder", (2, 7)),
        ("loop", (2, 3, 4)),
        ("loop", (1, 6, 4)),
        ("detector", (2, 3, 32, 48)),
    ],
)
def test_a_file_costs_what_its_layer_does_when_run(saved, suffix, name, shape):
    file, live = (
        model_of(saved[suffix] / f"{name}{suffix}", shape),
        model_of(nets.SAVED[name][0](), shape),
    )
    assert not file.uncounted and not live.uncounted and not file.warnings
    assert [port.shape for port in file.outputs] == [port.shape for port in live.outputs]
    for figure in ("params", "buffers", "macs"):
        assert getattr(file.totals, figure) == getattr(live.totals, figure), figure
    # Only a run also counts the arithmetic on sizes.
    assert file.totals.flops == pytest.approx(live.totals.flops, abs=20)
    assert file.totals.peak_activation_bytes == pytest.approx(
        live.totals.peak_activation_bytes, rel=0.05
    )


@given(st.integers(1, 3), st.integers(9, 30), st.integers(9, 30))
def test_shapes_are_right_at_any_size(saved, batch, height, width):
    shape = (batch, 4, height, width)
    expected = [tuple(tensor.shape) for tensor in nets.Windows()(paddle.zeros(shape))]
    assert [p.shape for p in model_of(saved[".json"] / "windows.json", shape).outputs] == expected


def test_pir_keeps_the_tree_of_layers(saved):
    layers = {layer.path: layer for layer in model_of(saved[".json"] / "resnet.json").layers}
    stem = layers["Sequential.Conv2D"]
    assert (stem.type, stem.params, stem.macs) == ("Conv2D", 64 * 49 + 64, 14 * 14 * 64 * 49)


@forms
def test_summary_needs_no_paddle(saved, suffix):
    code = (
        "import sys; sys.modules['paddle'] = None; import layerscope; "
        "print(layerscope.summary(sys.argv[1], weights=True).totals.macs)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, saved[suffix] / f"resnet{suffix}"],
        capture_output=True,
        text=True,
    )
    assert (done.stdout, done.stderr) == ("16229888\n", "")


@forms
def test_suppression_is_taken_at_its_limit_and_says_so(saved, suffix):
    model = model_of(saved[suffix] / f"detector{suffix}", (3, 3, 32, 32))
    assert model.outputs[0].shape == (3 * 5, 6)
    assert "matrix_nms" in model.notes[0]


@forms
@pytest.mark.parametrize(
    ("name", "given_input", "words"),
    [
        ("reader", None, r"x \(\?x3x16x\?\).*--input x=1x3x16x224"),
        ("resnet", "1x3x28x28", "x=1x3x28x28: conv2d.* takes 1 channel, not 3"),
        ("resnet", "1x28x28", "does not fit.*--input x=1x1x28x28"),
        ("resnet", "image=1x1x28x28", "no input named image.*x "),
        ("resnet", "1x1x28x28:int64", "is float32 in the model, not int64"),
        ("resnet", ["1x1x28x28", "1x2"], "2 inputs were given"),
        ("windows", "1x4x2x2", "window for only 2x2"),
    ],
)
def test_inputs_that_do_not_fit(saved, suffix, name, given_input, words):
    with pytest.raises(LayerscopeError, match=words):
        layerscope.summary(saved[suffix] / f"{name}{suffix}", given_input)


@forms
def test_another_size_than_the_saved_one(saved, suffix):
    model = model_of(saved[suffix] / f"resnet{suffix}", (1, 1, 64, 40))
    assert model.totals.macs == model_of(nets.ResNet(), (1, 1, 64, 40)).totals.macs
    assert "saved for the input x (?x1x28x28)" in model.warnings[0]


@forms
@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
def test_a_truncated_program(saved, suffix, share, tmp_path):
    content = (saved[suffix] / f"resnet{suffix}").read_bytes()
    (tmp_path / f"cut{suffix}").write_bytes(content[: int(len(content) * share)])
    with pytest.raises(LayerscopeError, match="truncated or damaged Paddle model"):
        layerscope.summary(tmp_path / f"cut{suffix}")


@forms
@given(place=st.floats(0, 1, exclude_max=True), byte=st.integers(0, 255))
def test_a_changed_byte_gives_a_report_or_a_message(saved, suffix, place, byte):
    content = bytearray((saved[suffix] / f"reader{suffix}").read_bytes())
    content[int(place * len(content))] = byte
    path = saved[suffix] / f"changed{suffix}"
    path.write_bytes(content)
    try:
        assert layerscope.summary(path, (1, 3, 16, 32)).totals.params >= 0
    except LayerscopeError as error:
        assert error.exit_status == 2


@forms
def test_missing_and_foreign_weights(saved, suffix, tmp_path):
    path = shutil.copy(saved[suffix] / f"resnet{suffix}", tmp_path)
    assert not model_of(path).warnings
    with pytest.raises(LayerscopeError, match=r"Can't read the weights .*resnet\.pdiparams"):
        layerscope.summary(path, weights=True)
    shutil.copy(saved[suffix] / "reader.pdiparams", tmp_path / "resnet.pdiparams")
    assert "do not belong" in model_of(path).warnings[0]
    with pytest.raises(LayerscopeError, match="damaged or do not belong"):
        layerscope.profile(path)


def test_an_unknown_operator_is_named_and_the_rest_counted(saved, tmp_path):
    text = (saved[".json"] / "resnet.json").read_text().replace('"1.softmax"', '"1.mystery"')
    (tmp_path / "odd.json").write_text(json.dumps(json.loads(text), indent=1))
    model = model_of(tmp_path / "odd.json")
    assert [(one.op, one.count) for one in model.uncounted] == [("mystery", 1)]
    assert model.totals.macs == 16_229_888


@forms
def test_control_by_data_is_not_passed_off_as_exact(saved, suffix):
    model = model_of(saved[suffix] / f"steered{suffix}")
    assert model.totals.macs == 2 * 16
    assert {one.op for one in model.uncounted} == {"if", "while"}
    assert "first branch" in model.warnings[0]


def test_weights_have_their_own_values(saved):
    files = [folder / f"marked{suffix}" for suffix, folder in saved.items()]
    for source in (nets.marked(), *files):
        model = model_of(source, (1, 2), weights=True)
        first, _, last = model.weights
        values = first.values
        assert (values.min, values.max, values.mean, values.zeros) == (-2, 6, 1, 0.5)
        assert (first.shape, first.dtype, first.bytes) == ((2, 2), "float32", 16)
        assert first.trainable
        assert not last.trainable or source == files[1]  # a legacy file does not say
        assert model.warnings == (f"{last.name} holds 1 NaN and 0 infinite values.",)


def test_saved_models_run_side_by_side(saved):
    files = [folder / f"reader{suffix}" for suffix, folder in saved.items()]
    runs = layerscope.bench(files, (2, 3, 16, 40), runs=3, warmup=1, threads=1).runs
    assert [(run.runtime, run.error, run.batch, run.threads) for run in runs] == [
        ("paddle", None, 2, 1)
    ] * 2
    assert all(run.latency_us.median > 0 and run.peak_memory_bytes for run in runs)


@forms
def test_a_file_is_known_by_its_content(saved, suffix, tmp_path):
    shutil.copy(saved[suffix] / f"resnet{suffix}", tmp_path / "__model__")
    assert model_of(tmp_path / "__model__").totals.macs == 16_229_888


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("m.pdiparams", r"Give the m\.json"),
        ("m.pdparams", "--checkpoint"),
        ("m.pdmodel", "damaged"),
    ],
)
def test_files_that_are_not_a_program(saved, name, words, tmp_path):
    shutil.copy(saved[".json"] / "reader.pdiparams", tmp_path / name)
    with pytest.raises(LayerscopeError, match=words):
        layerscope.summary(tmp_path / name)


@forms
def test_fused_kernels_find_their_layers(saved, suffix):
    report = layerscope.profile(saved[suffix] / f"resnet{suffix}", runs=2, warmup=1, threads=1)
    (run,), (model,) = report.runs, report.models
    assert run.error is None and all(kernel.time_us > 0 for kernel in run.kernels)
    assert all(kernel.layers or kernel.inserted for kernel in run.kernels)
    assert sum(kernel.macs or 0 for kernel in run.kernels) == 16_229_888
    for kernel in (kernel for kernel in run.kernels if kernel.kind == "convolution"):
        weight = model.operators[kernel.operators[0]].input_shapes[1]
        assert weight in kernel.input_shapes


def test_a_model_that_onednn_refuses_still_runs(saved):
    (run,) = layerscope.bench(saved[".json"] / "moves.json", (1, 4, 8, 8), runs=2, warmup=1).runs
    assert run.error is None and run.latency_us.median > 0


def test_a_second_stage_is_counted_for_every_proposal():
    scores, counts = Value("s", (100, 5), "float32"), Value("n", (2,), "int32")
    args = {"x": Value("b", (100, 5, 4), "float32"), "scores": scores, "rois_num": counts}
    node = Node("", "", "multiclass_nms3", "", {**args, "nms_top_k": 4, "keep_top_k": -1})
    assert RULES[node.key](node) == [(2 * 5 * 4, 6), (2 * 5 * 4, 1), (2,)]
