"""`optimize` of models that generate, on the fake clock."""

import shutil

import numpy as np
import onnx
import pytest
import tokenizers

import layerscope
from layerscope._onnx.decoder_files import encoder_path
from tests.generative import plain
from tests.generators import VOCABULARY
from tests.optimizer.graphs import op_types

LINES = np.random.default_rng(0).integers(0, VOCABULARY, (60, 24))
UNSEEN = np.random.default_rng(1).integers(0, VOCABULARY, (100, 24))


@pytest.fixture
def text(tmp_path, exported):
    """A decoder, with lines of text and a tokenizer beside it as Optimum leaves one."""
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "lines.txt").write_text("\n".join(" ".join(f"w{n}" for n in row) for row in LINES))
    return shutil.copyfile(exported("llama")[1], tmp_path / "lm.onnx"), tmp_path / "lines.txt"


def bits_of(path):
    nodes = (node for node in onnx.load(path).graph.node if node.op_type == "MatMulNBits")
    return [a.i for node in nodes for a in node.attribute if a.name == "bits"]


def agreement(first, second):
    return (plain.predict(first, UNSEEN) == plain.predict(second, UNSEEN)).mean()


def chosen_accuracy(report):
    return report.runs[next(row for row in report.candidates if row.chosen).run].accuracy


@pytest.mark.usefixtures("optimize")
def test_int4_reports_the_agreement_of_a_decoder_that_is_timed_with_a_full_cache(text, tmp_path):
    (model, lines), output = text, tmp_path / "out.onnx"
    report = layerscope.optimize(model, output=output, int4=True, runtime_ops=True, data=lines)
    assert bits_of(output) == [4] * (2 * 7 + 1) and "MultiHeadAttention" in op_types(output)
    assert report.output_precision == "int4" and all(check.passed for check in report.checks)
    shapes = {tensor.name: tensor.shape for tensor in report.models[1].inputs}
    assert (shapes["input_ids"], shapes["past_key_values.0.key"]) == ((1, 1), (1, 2, 32, 8))
    accuracy = chosen_accuracy(report)
    assert (accuracy.metric, accuracy.samples) == ("next-token", 30)
    assert accuracy.value == pytest.approx(agreement(model, output), abs=0.06)
    assert any("not standard ONNX" in note for note in report.notes)


@pytest.mark.usefixtures("optimize")
def test_max_drop_gives_the_worst_layers_8_bits(text, tmp_path):
    (model, lines), output = text, tmp_path / "out.onnx"
    report = layerscope.optimize(
        model, output=output, int4=True, data=lines, max_drop="25%", keep_float="lm_head"
    )
    assert {4, 8} == {*bits_of(output)} and agreement(model, output) > 0.72
    layers = {layer.path: layer for layer in report.layer_precisions}
    assert (layers["lm_head"].precision, layers["lm_head"].reason) == ("float32", "requested")
    assert sum(layer.precision == "int8" for layer in layers.values()) == bits_of(output).count(8)
    assert "Layers with more than 4 bits" in str(report)


@pytest.mark.usefixtures("optimize")
def test_both_parts_of_an_encoder_decoder_are_judged_by_their_tokens(exported, tmp_path):
    (_, model, _), output = exported("whisper"), tmp_path / "out.onnx"
    sounds = np.random.default_rng(0).standard_normal((6, 1, 8, 100), np.float32)
    report = layerscope.optimize(
        model,
        output=output,
        int4=True,
        keep_float="proj_out",
        data=[{"input_features": one} for one in sounds],
    )
    assert bits_of(output) and bits_of(encoder_path(output))
    assert [check.subject for check in report.checks if check.name == "accuracy"] == [
        "out.onnx",
        "out.encoder.onnx",
    ]
    assert chosen_accuracy(report).metric == "next-token"
    assert 0.3 < chosen_accuracy(report).value < 1  # far above the chance of 1 in 96
    assert plain.generate(output, {"input_features": sounds[0]}, 4, start=3).shape == (1, 4)


@pytest.mark.parametrize("other", ["int8", "fp16"])
def test_int4_excludes_other_precisions(tmp_path, other):
    with pytest.raises(layerscope.LayerscopeError, match=f"--int4 and --{other} exclude"):
        layerscope.optimize("lm.onnx", output=tmp_path / "out.onnx", int4=True, **{other: True})
