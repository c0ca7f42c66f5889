"""Tokens a second of `bench --generate` against a plain decoding loop, with one thread.

It downloads SmolLM2 and whisper-tiny. Arguments such as `whisper openvino` choose the rows.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

import layerscope
from layerscope._onnx.decoder_files import encoder_path

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (transformers.AutoModelForCausalLM, 128),
    "openai/whisper-tiny": (transformers.AutoModelForSpeechSeq2Seq, 1),
}
RUNTIMES = ("torch", "onnxruntime", "openvino")
NEW_TOKENS = 32
PAIRS = 5
GENERATIONS = 3
TOLERANCE = 0.1
FEATURES = np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32)

Run = Callable[[dict], dict]


@torch.inference_mode()
def torch_loop(model, prompt: int) -> Iterator[None]:
    """Yield after each new token."""
    tokens, state = torch.ones(1, prompt, dtype=torch.long), {"use_cache": True}
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    if model.config.is_encoder_decoder:
        state["encoder_outputs"] = model.get_encoder()(torch.from_numpy(FEATURES))
    for _ in range(NEW_TOKENS):
        result = model(**{name: tokens}, **state)
        cache = "cache" if "cache" in result else "past_key_values"
        state[cache] = result[cache]
        tokens = result.logits[:, -1:].argmax(-1)
        yield


def onnx_loop(decoder: Run, encoder: Run | None, shapes: dict, prompt: int) -> Iterator[None]:
    """Yield after each new token. The cache passes through numpy, as in most applications."""

    def keep(outputs: dict) -> None:
        for name, value in outputs.items():
            state[name.replace("present", "past_key_values")] = value

    caches = {name: dims for name, dims in shapes.items() if name.startswith("past")}
    state = {name: np.zeros((1, dims[1], 0, dims[3]), np.float32) for name, dims in caches.items()}
    if encoder:
        keep(encoder({"input_features": FEATURES}))
    tokens, length = np.ones((1, prompt), np.int64), 0
    for _ in range(NEW_TOKENS):
        start, length = length, length + tokens.shape[1]
        state["input_ids"], state["attention_mask"] = tokens, np.ones((1, length), np.int64)
        state["position_ids"] = np.arange(start, length)[None]
        keep(decoder({name: state[name] for name in shapes}))
        tokens = state["logits"][:, -1:].argmax(-1)
        yield


def open_onnxruntime(path: Path) -> Run:
    import onnxruntime  # after layerscope, which switches its telemetry off

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def open_openvino(path: Path) -> Run:
    sys.modules["openvino_telemetry"] = None
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": 1}
    model = openvino.Core().compile_model(path, "CPU", settings)
    names = [port.any_name for port in model.outputs]
    return lambda feeds: dict(zip(names, model(feeds).to_tuple(), strict=True))


def make_loop(runtime: str, model, path: Path, prompt: int) -> Callable[[], Iterator[None]]:
    if runtime == "torch":
        return partial(torch_loop, model, prompt)
    import onnx

    open_file = {"onnxruntime": open_onnxruntime, "openvino": open_openvino}[runtime]
    ports = onnx.load(path, load_external_data=False).graph.input
    shapes = {port.name: [d.dim_value for d in port.type.tensor_type.shape.dim] for port in ports}
    encoder = open_file(encoder_path(path)) if model.config.is_encoder_decoder else None
    return partial(onnx_loop, open_file(path), encoder, shapes, prompt)


def tokens_per_s(loop: Callable[[], Iterator[None]]) -> float:
    times = [time.perf_counter() for _ in loop()]
    return (len(times) - 1) / (times[-1] - times[0])


def compare(runtime: str, model, path: Path, prompt: int) -> str:
    loop, ours, plain = make_loop(runtime, model, path, prompt), [], []
    tokens_per_s(loop)
    for _ in range(PAIRS):
        (run,) = layerscope.bench(
            model if runtime == "torch" else path,
            runtime=runtime,
            prompt=prompt,
            generate=NEW_TOKENS,
            threads=1,
            warmup=0,
            runs=GENERATIONS,
        ).runs
        ours.append(run.generation.tokens_per_s)
        plain.append(statistics.median(tokens_per_s(loop) for _ in range(GENERATIONS)))
    ratio = statistics.median(a / b for a, b in zip(ours, plain, strict=True))
    verdict = "met" if abs(ratio - 1) <= TOLERANCE else "MISSED"
    return (
        f"{runtime} ({run.precision}): {statistics.median(ours):.1f} tokens a second, {ratio:.3f}x "
        f"a plain loop's {statistics.median(plain):.1f} (within 10%: {verdict})"
    )


def main() -> None:
    torch.set_num_threads(1)
    for name, (kind, prompt) in MODELS.items():
        chosen = [r for r in RUNTIMES if all(word in f"{name} {r}" for word in sys.argv[1:])]
        if not chosen:
            continue
        model = kind.from_pretrained(name, dtype=torch.float32).eval()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            layerscope.export(model, runtime="onnxruntime", output=path)
            for runtime in chosen:
                print(f"{name} on {compare(runtime, model, path, prompt)}", flush=True)


if __name__ == "__main__":
    main()
