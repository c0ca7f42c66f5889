import json
import subprocess
import sys

import pytest
import torch
import transformers

import layerscope
from layerscope import LayerscopeError, _readers
from layerscope._request import Source


@pytest.fixture
def folder(tmp_path):
    def write(architecture, model_type, **config):
        config |= {"architectures": [architecture], "model_type": model_type}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return write


def llama_macs(tokens, keys, *, layers, width, hidden, vocabulary, kv_width):
    block = 2 * width * width + 2 * width * kv_width + 3 * width * hidden + 2 * keys * width
    return tokens * (layers * block + width * vocabulary)


TINY = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 100,
}
TINY_SIZES = {"layers": 2, "width": 32, "hidden": 48, "vocabulary": 100, "kv_width": 16}


def counted(report):
    """Leaves out rotary embeddings' tiny outer product, which only some releases compute so."""
    assert not report.uncounted
    assert not report.models[0].warnings
    return sum(op.macs for op in report.models[0].operators if "rotary" not in op.path)


@pytest.mark.parametrize(
    ("architecture", "model_type", "gmacs"),
    [("BertModel", "bert", 11.17), ("GPT2LMHeadModel", "gpt2", 16.11)],
)
def test_base_models_at_128_tokens(folder, shapes_only, architecture, model_type, gmacs):
    inputs = {"input_ids": (1, 128), "attention_mask": (1, 128)}
    report = layerscope.summary(folder(architecture, model_type), inputs)
    assert round(counted(report) / 1e9, 2) == gmacs
    assert (report.models[0].decoding is None) == (model_type == "bert")


def test_llama_7b_at_2048_tokens(folder, shapes_only):
    report = layerscope.summary(folder("LlamaForCausalLM", "llama", dtype="float16"), "1x2048")
    assert round(report.totals.macs / 1e9) == 14_631
    assert report.totals.params == 6_738_415_616
    assert report.models[0].weight_bytes_by_dtype["float16"] == 2 * 6_738_415_616
    assert report.models[0].decoding.kv_cache_bytes == 2 * 32 * 2048 * 4096 * 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_70b_takes_under_2_gb(folder):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    path = folder(
        "LlamaForCausalLM", "llama", num_attention_heads=64, num_key_value_heads=8, **sizes
    )
    code = r"""
import layerscope, re, sys
print(layerscope.summary(sys.argv[1], "1x4096").totals.params)
print(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1])
"""
    params, kilobytes = map(
        int, subprocess.check_output([sys.executable, "-c", code, path]).split()
    )
    assert params == 68_976_648_192
    assert kilobytes * 1024 < 2e9


def test_decoding_step_of_a_built_model(shapes_only):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY))
    mask = torch.tensor([[1] * 10, [0] * 3 + [1] * 7])
    kwargs = {"input_ids": torch.ones(2, 10, dtype=torch.long), "attention_mask": mask}
    report = layerscope.summary(model, kwargs=kwargs)
    step = report.models[0].decoding
    assert counted(report) == 2 * llama_macs(10, 10, **TINY_SIZES)
    assert step.step_macs == pytest.approx(2 * llama_macs(1, 11, **TINY_SIZES), abs=8)
    assert (step.context, step.kv_cache_bytes) == (10, 2 * 2 * (2 * 10 * 16) * 4)


@pytest.mark.parametrize("experts", ["grouped_mm", "batched_mm", "eager"])
def test_mixtral(folder, experts):
    path = folder("MixtralForCausalLM", "mixtral", num_local_experts=4, **TINY)
    report = layerscope.summary(path, "1x12", arg={"experts_implementation": experts})
    two_experts = llama_macs(12, 12, **TINY_SIZES | {"hidden": 2 * 48})
    assert counted(report) == two_experts + 2 * 12 * 32 * 4


def encoder_decoder_macs(source, target, *, width=32, hidden=48, vocabulary=100):
    encoder = source * (4 * width**2 + 2 * source * width + 2 * width * hidden)
    cross = (2 * target + 2 * source) * width**2 + 2 * target * source * width
    decoder = target * (4 * width**2 + 2 * target * width + 2 * width * hidden)
    return encoder + cross + decoder + target * width * vocabulary


def test_t5(folder, shapes_only):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    path = folder("T5ForConditionalGeneration", "t5", vocab_size=100, **sizes)
    report = layerscope.summary(path, {"input_ids": (1, 9), "decoder_input_ids": (1, 5)})
    assert counted(report) == encoder_decoder_macs(9, 5)
    assert report.models[0].decoding.kv_cache_bytes == 2 * (9 + 5) * 32 * 4
    assert counted(layerscope.summary(path, "1x9")) == encoder_decoder_macs(9, 9)


def test_whisper_with_its_usual_inputs(folder, shapes_only):
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}
    sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
    sizes |= {"max_source_positions": 20, "max_target_positions": 6, "num_mel_bins": 8}
    path = folder(
        "WhisperForConditionalGeneration",
        "whisper",
        d_model=32,
        vocab_size=100,
        pad_token_id=0,
        **sizes,
    )
    report = layerscope.summary(path)
    assert counted(report) == 40 * 3 * 8 * 32 + 20 * 3 * 32 * 32 + encoder_decoder_macs(20, 6)
    assert "input_features=1x8x40" in report.models[0].notes[0]


def test_arguments_change_the_config_and_class_the_head(folder):
    path = folder("GPT2LMHeadModel", "gpt2")
    report = layerscope.summary(path, "1x4", arg={"num_hidden_layers": 1}, class_="GPT2Model")
    assert report.totals.macs == 4 * 12 * 768**2 + 2 * 4 * 4 * 768
    with pytest.raises(LayerscopeError, match="Did you mean n_layer"):
        layerscope.summary(path, arg={"n_layers": 1})
    with pytest.raises(LayerscopeError, match="Did you mean GPT2Model"):
        layerscope.summary(path, class_="GPT2Modle")
    with pytest.raises(LayerscopeError, match=r"wpe.*outside an embedding of 1024"):
        layerscope.summary(path, "1x2000")


def test_a_model_loaded_to_run_does_run(tmp_path):
    original = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY)).eval()
    original.save_pretrained(tmp_path)
    for options in ({"pretrained": True}, {"checkpoint": tmp_path / "model.safetensors"}):
        loaded = _readers.load(Source(tmp_path, **options), run=True)
        assert not loaded.random_weights
        assert torch.equal(loaded.module(**loaded.kwargs).logits, original(**loaded.kwargs).logits)


REMOTE = """
import pathlib, torch, transformers
pathlib.Path({sign!r}).touch()

class Config(transformers.PretrainedConfig):
    model_type = "homemade"

class Homemade(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.f = torch.nn.Linear(4, 3)

    def forward(self, x):
        return self.f(x)
"""


def test_remote_code_runs_only_with_trust(folder, tmp_path, monkeypatch):
    cache = str(tmp_path / "modules")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", cache)
    monkeypatch.syspath_prepend(cache)
    auto_map = {"AutoConfig": "own.Config", "AutoModel": "own.Homemade"}
    path = folder("Homemade", "homemade", auto_map=auto_map)
    (path / "own.py").write_text(REMOTE.format(sign=str(path / "ran")))
    with pytest.raises(LayerscopeError, match="--trust"):
        layerscope.summary(path, "2x4")
    assert not (path / "ran").exists()
    assert layerscope.summary(path, "2x4", trust=True).totals.macs == 2 * 4 * 3


def test_a_model_too_large_to_run_is_refused(folder):
    path = folder("LlamaForCausalLM", "llama", num_hidden_layers=1, vocab_size=2**30)
    with pytest.raises(LayerscopeError, match="GB of memory is free"):
        _readers.load(Source(path), run=True)


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_training_a_language_model(folder, shapes_only, family):
    path = folder(f"{family}ForCausalLM", family.lower(), **TINY)
    report = layerscope.summary(path, ["input_ids=2x10", "labels=2x10"], train=True)
    assert report.models[0].training.backward_macs == 2 * counted(report)


def test_a_damaged_config(tmp_path):
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(LayerscopeError, match=r"config\.json"):
        layerscope.summary(tmp_path)


def test_a_config_is_named_by_its_folder(folder):
    with pytest.raises(LayerscopeError, match="by its folder"):
        layerscope.summary(folder("BertModel", "bert") / "config.json")


def test_flan_t5_has_a_head_of_its_own(folder):
    sizes = {"d_model": 512, "d_ff": 1024, "num_layers": 8, "num_heads": 6}
    sizes |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    path = folder("T5ForConditionalGeneration", "t5", **sizes)
    assert layerscope.summary(path, "1x4").totals.params == 76_961_152  # flan-t5-small's weights


def bart(folder, head, **config):
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}
    sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
    return folder(f"Bart{head}", "bart", d_model=32, vocab_size=100, **sizes, **config)


def test_a_classifier_that_looks_for_the_end_token(folder, shapes_only):
    report = layerscope.summary(bart(folder, "ForSequenceClassification", num_labels=3), "2x9")
    assert counted(report) == 2 * (encoder_decoder_macs(9, 9, vocabulary=0) + 32 * 32 + 32 * 3)
    assert report.models[0].decoding is None


def test_layer_drop_is_off_unless_asked_for(folder):
    path = bart(folder, "ForConditionalGeneration", encoder_layerdrop=0.99)
    assert counted(layerscope.summary(path, "1x9", train=True)) == encoder_decoder_macs(9, 9)
    report = layerscope.summary(path, "1x9", train=True, arg={"encoder_layerdrop": 0.99})
    assert "LayerDrop" in report.models[0].notes[-1]


def test_a_full_context_has_no_next_token(folder):
    model = layerscope.summary(folder("GPT2LMHeadModel", "gpt2", n_layer=1), "1x1024").models[0]
    assert (model.decoding, model.warnings) == (None, ())
    assert "one token fewer" in model.notes[-1]


def test_a_quantised_config_is_owned_up_to(folder):
    path = folder("LlamaForCausalLM", "llama", quantization_config={"quant_method": "awq"}, **TINY)
    assert "unquantised" in layerscope.summary(path).models[0].warnings[0]


def test_an_image_among_the_tokens(folder, shapes_only):
    vision = TINY | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    parts = {"text_config": TINY | {"model_type": "llama"}, "vision_config": vision}
    path = folder("LlavaForConditionalGeneration", "llava", image_token_index=9, **parts)
    assert "given no pixel_values" in layerscope.summary(path).models[0].warnings[0]
    inputs = {"input_ids": torch.tensor([[9, 9, 9, 9, 1, 2]]), "pixel_values": (1, 3, 8, 8)}
    tower = 4 * 48 * 32 + 2 * 5 * (4 * 32**2 + 2 * 5 * 32 + 2 * 32 * 48)
    expected = tower + 4 * 2 * 32**2 + llama_macs(6, 6, **TINY_SIZES)
    assert counted(layerscope.summary(path, inputs)) == expected


def test_a_checkpoint_under_the_names_of_an_older_release(tmp_path):
    config = transformers.MixtralConfig(num_local_experts=4, **TINY)
    original = transformers.MixtralForCausalLM(config).eval()
    original.save_pretrained(tmp_path)  # with a tensor for each expert, as on the hub
    source = Source(tmp_path, checkpoint=tmp_path / "model.safetensors")
    loaded = _readers.load(source, run=True)
    assert torch.equal(loaded.module(**loaded.kwargs).logits, original(**loaded.kwargs).logits)
    for change in ({"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"vocab_size": 50}):
        with pytest.raises(LayerscopeError, match="doesn't fit"):
            layerscope.summary(tmp_path, checkpoint=source.checkpoint, arg=change)


@pytest.mark.hub
def test_a_model_on_the_hub(hub_file, capfd):
    hub_file("distilbert/distilgpt2", "config.json")
    capfd.readouterr()
    report = layerscope.summary("hf:distilbert/distilgpt2", "1x8")
    assert report.totals.params == 81_912_576
    assert report.totals.macs == 8 * (6 * (12 * 768**2 + 2 * 8 * 768) + 768 * 50257)
    assert capfd.readouterr() == ("", "")
