"""`export` of models that generate. The expected tokens come from transformers' own `generate`."""

import numpy as np
import onnx
import pytest
import torch
import transformers

import layerscope
from layerscope._convert import cache_modules
from layerscope._onnx.decoder_files import encoder_path
from layerscope._optimizer.build import apply_steps
from layerscope._optimizer.steps import Rewrite
from tests import generators
from tests.generative import plain
from tests.optimizer.graphs import op_types

NEW = 10
RANDOM = np.random.default_rng(0)
TEXT = {
    "input_ids": RANDOM.integers(4, generators.VOCABULARY, (3, 9)),
    "attention_mask": (np.arange(9) >= np.array([[0], [2], [5]])).astype(np.int64),
}
INPUTS = {
    "llama": TEXT,
    "t5": TEXT,
    "whisper": {"input_features": RANDOM.standard_normal((3, 8, 100), np.float32)},
}


def generate_with_transformers(model, inputs):
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    settings = {"max_new_tokens": NEW, "do_sample": False, "eos_token_id": -1, "pad_token_id": 0}
    return transformers.GenerationMixin.generate(model, **tensors, **settings)[:, -NEW:].numpy()


def start_of(model):
    return model.config.decoder_start_token_id if model.config.is_encoder_decoder else None


def inputs_of(path):
    return [port.name for port in onnx.load(path).graph.input]


@pytest.mark.parametrize("name", INPUTS)
def test_a_padded_batch_generates_the_same_tokens_as_transformers(exported, name):
    model, path, report = exported(name)
    assert [(c.name, c.passed, c.conclusive) for c in report.checks] == [
        ("outputs", True, True),
        ("tokens", True, True),
    ]
    tokens = plain.generate(path, INPUTS[name], NEW, start_of(model))
    assert (tokens == generate_with_transformers(model, INPUTS[name])).all()
    assert model.config._attn_implementation == "sdpa"  # as the user had it


@pytest.mark.parametrize(("name", "count"), [("llama", 2), ("t5", 4), ("whisper", 4)])
def test_fused_attention_generates_the_same_tokens(exported, tmp_path, name, count):
    model, path, _ = exported(name)
    fused = tmp_path / path.name
    for source, target in [(path, fused), (encoder_path(path), encoder_path(fused))]:
        if source.exists():
            apply_steps(source, [Rewrite("fuse-attention")], source, target)
            assert "Softmax" not in op_types(target)
    assert op_types(fused).count("MultiHeadAttention") == count
    assert op_types(fused).count("RotaryEmbedding") == (4 if name == "llama" else 0)
    tokens = plain.generate(fused, INPUTS[name], NEW, start_of(model))
    assert (tokens == generate_with_transformers(model, INPUTS[name])).all()


def test_an_encoder_holds_none_of_the_decoder_but_its_key_and_value_projections(exported):
    _, path, _ = exported("whisper")
    weights = [tensor.name for tensor in onnx.load(encoder_path(path)).graph.initializer]
    borrowed = [name for name in weights if name.startswith("model.decoder")]
    assert borrowed and all(
        "encoder_attn.k_proj" in n or "encoder_attn.v_proj" in n for n in borrowed
    )
    metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    assert (metadata["context_length"], metadata["decoder_start_token_id"]) == ("40", "3")


def test_an_export_that_forgets_its_cache_fails_the_check(tmp_path, monkeypatch):
    fill = cache_modules._fill_cache
    monkeypatch.setattr(cache_modules, "_fill_cache", lambda past: fill([0 * one for one in past]))
    model = generators.llama(num_hidden_layers=1, intermediate_size=33).to(torch.bfloat16)
    report = layerscope.export(model, runtime="onnxruntime", output=tmp_path / "lm.onnx")
    assert not any(check.passed for check in report.checks)
    assert any("exported as float32" in note for note in report.notes)
    assert model.dtype == torch.bfloat16


def test_input_shapes_ask_for_a_single_pass(tmp_path):
    model, path = generators.llama(num_hidden_layers=1, use_cache=False), tmp_path / "lm.onnx"
    report = layerscope.export(model, "input_ids=1x8:int64", runtime="onnxruntime", output=path)
    assert report.checks[0].passed and inputs_of(path) == ["input_ids"]


@pytest.mark.parametrize(
    ("decoder", "encoder"),
    [
        ("tiny.onnx", "tiny.encoder.onnx"),
        ("tiny.decoder.onnx", "tiny.encoder.onnx"),
        ("decoder_model_merged_q4.onnx", "encoder_model_q4.onnx"),
    ],
)
def test_the_encoder_is_named_after_the_decoder(tmp_path, decoder, encoder):
    assert encoder_path(tmp_path / decoder) == tmp_path / encoder
