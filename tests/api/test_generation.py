"""Models that generate, on each runtime. Expected tokens come from transformers' own generate."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
import transformers

import layerscope
from layerscope import LayerscopeError, _readers
from layerscope._convert.generative import export_generative
from layerscope._measure.generation import generate_tokens, prepare_generation
from layerscope._measure.latency import measure
from layerscope._readers.generative import load_generator
from layerscope._render import render
from layerscope._request import Schedule, Source, Target
from layerscope._request.lengths import Lengths
from tests import generators
from tests.models import products

QUICK = {"threads": 1, "runs": 2, "warmup": 0}
ATTENTION, FEED_FORWARD, HEAD = 32 * (32 + 16 + 16 + 32), 3 * 32 * 64, 32 * generators.VOCABULARY
"""The weights of one block of the tiny Llama, and of its head."""


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives a tiny model by name, and the decoder file of its export."""
    made = {}

    def get(name):
        if name not in made:
            module = getattr(generators, name)()
            loaded = _readers.load(Source(module), run=True)
            made[name] = module, export_generative(loaded, tmp_path_factory.mktemp(name)).decoder
        return made[name]

    return get


def job_of(model, runtime, lengths, folder, timed="generation"):
    loaded = _readers.load(Source(model), run=True)
    job = prepare_generation(loaded, Target(runtime, threads=1), folder, lengths, timed)
    return job.with_options(optimize=False)  # which keeps OpenVINO in float32


def generate_greedily(module, feeds, count):
    inputs = {name: torch.tensor(array) for name, array in feeds.items()}
    if not module.config.is_encoder_decoder:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    result = transformers.GenerationMixin.generate(module, **inputs, **settings)
    return result.sequences[:, -count:].tolist(), torch.stack(result.logits, 1).numpy()


@pytest.mark.parametrize("name", ["llama", "t5", "whisper"])
@pytest.mark.parametrize("runtime", ["torch", "onnxruntime", "openvino"])
def test_the_loop_gives_the_tokens_of_transformers(name, runtime, exported, tmp_path):
    module, path = exported(name)
    job = job_of(module if runtime == "torch" else path, runtime, Lengths(5, 8), tmp_path)
    (tokens, logits), ours = (
        generate_greedily(module, job.feeds, 8),
        generate_tokens(job, logits=True),
    )
    assert ours["tokens"].tolist() == tokens
    np.testing.assert_allclose(ours["logits"], logits, atol=1e-3 * abs(logits).max())


def test_bench_has_a_row_for_each_prompt_and_checks_the_export(exported):
    runtimes = "torch,onnxruntime"
    report = layerscope.bench(
        exported("llama")[0], runtime=runtimes, prompt="4,40", generate=5, **QUICK
    )
    rows = [(run.runtime, run.generation.prompt_tokens) for run in report.runs]
    assert rows == [("torch", 4), ("torch", 40), ("onnxruntime", 4), ("onnxruntime", 40)]
    assert [check.passed for check in report.checks] == [True, True]
    assert all(run.peak_memory_bytes for run in report.runs[2:])
    for run in report.runs:
        times = run.generation.samples_us
        steps = np.reshape(times["decode"], (2, 4)).sum(1)
        first = np.add(times["encoder"], times["prefill"])
        assert run.generation.tokens_per_s == pytest.approx(np.median(4e6 / steps))
        assert run.generation.first_token_us == pytest.approx(np.median(first))
        assert (first + steps <= run.samples_us).all()
    assert "tokens a second, and its first token takes" in str(report).split("\n\n")[0]
    assert "Tokens a second against context" in render(report, "html")


def test_single_steps_can_be_timed_past_the_end_of_a_generation(exported, tmp_path):
    job = job_of(exported("whisper")[1], "onnxruntime", Lengths(38, 3), tmp_path, "step")
    (result,) = measure([job], Schedule(warmup=0, runs=7))
    assert (result.run.error, len(result.run.samples_us)) == (None, 7)


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime", "openvino"])
def test_a_profile_has_the_parts_of_the_prefill_and_of_a_step(runtime, exported, tmp_path):
    model = exported("llama")[runtime != "torch"]
    report = layerscope.profile(model, runtime=runtime, prompt=8, generate=6, **QUICK)
    prefill, step = ({p.name: p for p in run.generation.parts} for run in report.runs)
    assert [run.generation.context for run in report.runs] == [0, 10]
    assert prefill["attention"].macs == 2 * 8 * (ATTENTION + 2 * 32 * 8)
    assert prefill["feed-forward"].macs == 2 * 8 * FEED_FORWARD
    assert step["attention"].macs == 2 * (ATTENTION + 2 * 32 * 11)
    assert step["feed-forward"].weight_bytes == 4 * 2 * FEED_FORWARD
    assert step["output head"].macs == HEAD
    assert step["cache copies"].macs == 0 and step["cache copies"].time_us is not None
    for run in report.runs:
        assert sum(p.time_us or 0 for p in run.generation.parts) == pytest.approx(run.kernel_sum_us)
    assert "Time by part" in str(report) and "Time by part" in render(report, "html")
    report.save(tmp_path / "saved.json")
    assert layerscope.load(tmp_path / "saved.json") == report


def test_an_encoder_is_a_phase_of_its_own(exported):
    report = layerscope.profile(exported("whisper")[0], generate=4, **QUICK)
    assert [run.generation.phase for run in report.runs] == ["encoder", "prefill", "decode"]
    own, cross = 4 * 32 * 32 + 2 * 32 * 3, 2 * 32 * 32 + 2 * 32 * 50  # its keys are in the cache
    assert report.models[2].totals.macs == 2 * (own + cross + 2 * 32 * 64) + HEAD


def test_a_4_bit_file_is_counted_and_bounded_at_its_true_size(tmp_path):
    report = layerscope.profile(generators.fused_decoder(tmp_path), prompt=6, generate=4, **QUICK)
    (prefill, step), matrices = report.models, 32 * (64 + 32 + 96)
    assert prefill.uncounted == step.uncounted == ()
    assert step.totals.params == matrices + 96 * 32 + 2 * 32
    assert prefill.totals.macs == 6 * (matrices + 2 * 32 * 6)
    assert step.totals.macs == matrices + 2 * 32 * 8
    kinds = {kernel.op: kernel.kind for kernel in report.runs[1].kernels if kernel.layers}
    assert (kinds["MatMulNBits"], kinds["GroupQueryAttention"]) == ("matmul", "attention")
    assert report.runs[1].kernel_sum_us and report.runs[0].roofline.min_latency_us is None
    bound = report.runs[1].roofline
    packed, scales, cache, logits = matrices / 2, 4 * matrices / 32, 2 * 4 * 7 * 16, 96 / 2
    moved = bound.min_latency_us / 1e6 * bound.peak_bytes_per_s
    assert moved == pytest.approx(packed + scales + cache + logits)


def test_a_shared_cache_gives_the_same_logits(tmp_path):
    job = job_of(generators.fused_decoder(tmp_path), "onnxruntime", Lengths(5, 8), tmp_path)
    assert job.options["shared_cache"]
    shared, copied = (
        generate_tokens(job.with_options(shared_cache=is_shared), logits=True)["logits"]
        for is_shared in (True, False)
    )
    assert shared.std(1).min() > 0
    np.testing.assert_allclose(shared, copied, atol=1e-4)


@pytest.mark.hub
@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_optimums_merged_whisper_starts_an_english_transcript(runtime, hub_file, tmp_path):
    names = ("config.json", "onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx")
    _, encoder, _ = (hub_file("Xenova/whisper-tiny", name) for name in names)
    job = prepare_generation(
        load_generator(Source(encoder), run=True).loaded,
        Target(runtime, threads=1),
        tmp_path,
        Lengths(None, 3),
    )
    silence = {"input_features": np.full((1, 80, 3000), -1.5, np.float32)}
    english, transcribe, no_timestamps = 50259, 50359, 50363
    forced = np.array([[english, transcribe, no_timestamps]])
    tokens = generate_tokens(job, silence, forced=forced)["tokens"]
    assert tokens[0, 1:].tolist() == [transcribe, no_timestamps]


def test_llama_2_7b_in_int4_fits_a_raspberry_pi_5(tmp_path):
    sizes = {"max_position_embeddings": 4096, "dtype": "float16"}
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **sizes).save_pretrained(tmp_path)
    report = layerscope.summary(tmp_path, prompt=2048, chip="raspberry-pi-5", precision="int4")
    fit, cache = report.fit, 2 * 32 * 2048 * 4096 * 2
    assert fit.weight_bytes == pytest.approx(6_738_415_616 / 2, rel=1e-6)
    assert (fit.cache_bytes, fit.cache_precision) == (cache, "float16")
    matrices = 32 * (4 * 4096**2 + 3 * 4096 * 11008) + 4096 * 32000
    assert fit.max_tokens_per_s == pytest.approx(17e9 / (matrices / 2 + cache))
    assert report.roofline.min_latency_us is None
    assert "fits raspberry-pi-5 with 8 GiB of memory or more" in " ".join(str(report).split())


@pytest.mark.parametrize("part", [0, 1], ids=["module", "file"])
def test_the_cache_of_the_last_step_decides_the_fit(part, exported, tmp_path):
    (chip := tmp_path / "tiny.toml").write_text("[tiny]\nmemory_gb = 0.0001\n")
    report = layerscope.summary(exported("llama")[part], prompt=10, generate=22, chip=chip)
    assert (report.fit.context, report.fit.cache_bytes) == (30, 2 * 2 * 30 * 16 * 4)
    assert report.fit.step_bytes == 4 * (2 * (ATTENTION + FEED_FORWARD) + HEAD + 4 * 30 * 16)
    assert report.fit.max_tokens_per_s is None
    assert "does not fit tiny" in " ".join(str(report).split())


def test_only_the_chosen_experts_are_read():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 96}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        num_local_experts=8, num_experts_per_tok=2, **sizes, **heads
    )
    fit = layerscope.summary(transformers.MixtralForCausalLM(config), prompt=4, chip="pi5").fit
    assert fit.step_bytes - fit.cache_bytes == 4 * (ATTENTION + 8 * 32 + 2 * FEED_FORWARD + HEAD)


@pytest.mark.parametrize("command", [layerscope.bench, layerscope.profile, layerscope.summary])
def test_bad_requests_are_refused(command, exported, tmp_path):
    module, path = exported("llama")
    with pytest.raises(LayerscopeError, match=r"prompt of 65 tokens goes past .* 64 tokens"):
        command(path, prompt=65)
    with pytest.raises(LayerscopeError, match="Generating 6 tokens after a prompt of 60 goes past"):
        command(module, prompt=60, generate=6)
    with pytest.raises(LayerscopeError, match="does not: it has no input called input_ids"):
        command(products(tmp_path / "plain.onnx"), prompt=4)
    with pytest.raises(LayerscopeError, match="LlamaModel does not decode with a cache"):
        command(module.model, prompt=4)
    with pytest.raises(LayerscopeError, match="not a transformers model"):
        command(torch.nn.Linear(2, 2), prompt=4)
    with pytest.raises(
        LayerscopeError, match="gives a prompt of 3 tokens, and --prompt asks for 4"
    ):
        command(path, "input_ids=1x3", prompt=4)
    with pytest.raises(LayerscopeError, match="--prompt takes a whole number"):
        command(path, prompt=0)


def test_flags_that_do_not_suit_generating_are_refused(exported, tmp_path):
    module, path = exported("t5")
    with pytest.raises(LayerscopeError, match="its encoder is not beside it"):
        layerscope.bench(shutil.copy(path, tmp_path), generate=2)
    with pytest.raises(LayerscopeError, match="--data can't be used with --prompt"):
        layerscope.bench(path, generate=2, data="samples.txt")
    with pytest.raises(LayerscopeError, match="Use torch, onnxruntime, openvino"):
        layerscope.bench(module, generate=2, runtime="ncnn")
    with pytest.raises(LayerscopeError, match="needs Python on the device"):
        layerscope.bench(path, generate=2, device="adb")
    with pytest.raises(LayerscopeError, match="takes one --prompt length"):
        layerscope.profile(path, prompt="4,8")
    with pytest.raises(LayerscopeError, match="--generate 2 or more"):
        layerscope.profile(path, generate=1)


def test_one_pass_of_a_decoder_says_how_to_generate(exported):
    (run,) = layerscope.bench(exported("whisper")[0], **QUICK).runs
    assert run.real_time_factor is None and any("Add --generate" in note for note in run.notes)


def test_whisper_is_held_against_its_window_of_sound(exported):
    (run,) = layerscope.bench(exported("whisper")[1], generate=3, batch=2, **QUICK).runs
    assert (run.batch, run.audio_us) == (2, 2 * 100 * 10_000)
    assert run.real_time_factor == pytest.approx(run.latency_us.median / 2e6)


def sound_model(path, text):
    onnx.save(onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + text), path)
    return path


def test_a_waveform_gets_its_rate_from_a_file_or_the_flag(tmp_path):
    import soundfile

    path = sound_model(
        tmp_path / "ear.onnx", "ear (float[1,8000] audio) => (float[1,8000] y) { y = Relu(audio) }"
    )
    (run,) = layerscope.bench(path, **QUICK).runs
    assert run.real_time_factor is None and "give --sample-rate" in run.notes[-1]
    report = layerscope.bench(path, sample_rate=16_000, **QUICK)
    assert report.runs[0].audio_us == 500_000
    assert "for 500 ms of sound, which is faster than real time" in " ".join(str(report).split())
    for samples, length_us in ((2000, 250_000), (24_000, 1_000_000)):  # padded, and then cut
        soundfile.write(tmp_path / "clip.wav", np.zeros(samples), 8000)
        assert layerscope.bench(path, tmp_path / "clip.wav", **QUICK).runs[0].audio_us == length_us


def test_a_voice_is_held_against_the_sound_that_it_makes(tmp_path):
    path = sound_model(
        tmp_path / "voice.onnx",
        "voice (int64[1,20] ids) => (float[1,?] wave) { times = Constant<value = int64[2] {1, 100}>"
        "() \n floats = Cast<to = 1>(ids) \n wave = Tile(floats, times) }",
    )
    assert layerscope.bench(path, **QUICK).runs[0].audio_us is None
    (tmp_path / "voice.onnx.json").write_text(json.dumps({"audio": {"sample_rate": 8000}}))
    assert layerscope.bench(path, **QUICK).runs[0].audio_us == 250_000
