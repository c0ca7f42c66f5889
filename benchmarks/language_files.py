"""`export` and `optimize` on SmolLM2-135M-Instruct and whisper-tiny, with one thread.

The tokens, times and agreement come from this script's own loops. An argument names a folder in
which the files are kept, and from which they are used again.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import transformers
from _models import models_folder
from trained_models import open_session, show, time_ratios

import layerscope

SMOL, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
CONTEXT, NEW_TOKENS, ROUNDS = 128, 32, 7


def make_files(folder: Path) -> None:
    def export(model: str, output: Path) -> object:
        return layerscope.export(
            f"hf:{model}", pretrained=True, runtime="onnxruntime", output=output
        )

    def optimize(model: str, output: Path, **flags: object) -> object:
        return layerscope.optimize(
            folder / model, output=output, runtime_ops=True, threads=1, **flags
        )

    lines = models_folder() / "sentences.txt"
    steps = {
        "smol.onnx": lambda path: export(SMOL, path),
        "smol.int4.onnx": lambda path: optimize("smol.onnx", path, int4=True),
        "smol.rounded.onnx": lambda path: optimize("smol.onnx", path, int4=True, data=lines),
        "whisper.onnx": lambda path: export(WHISPER, path),
        "whisper.int8.onnx": lambda path: optimize("whisper.onnx", path, int8=True),
    }
    for name, make in steps.items():
        if not (folder / name).exists():
            start, report = time.perf_counter(), make(folder / name)
            print(f"{name}, in {time.perf_counter() - start:.0f} s: {str(report).splitlines()[0]}")


def decode_on_torch(model, tokens: np.ndarray, **inputs: object) -> Iterator[int]:
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    inputs[name] = torch.tensor(tokens)
    while True:
        result = model(**inputs, use_cache=True)
        inputs |= {
            name: result.logits[:, -1:].argmax(-1),
            "past_key_values": result.past_key_values,
        }
        yield int(inputs[name])


def call_decoder(session, tokens: np.ndarray, past: int, cache: dict) -> dict[str, np.ndarray]:
    """Return the logits, and the cache under the names of the inputs."""
    total = past + tokens.shape[1]
    given = cache | {
        "input_ids": tokens,
        "attention_mask": np.ones((1, total), np.int64),
        "position_ids": np.arange(past, total)[None],
    }
    feeds = {
        port.name: given[port.name]
        if port.name in given
        else np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
        for port in session.get_inputs()
    }
    return cache | run(session, feeds)


def run(session, feeds: dict) -> dict[str, np.ndarray]:
    names = (port.name.replace("present", "past_key_values") for port in session.get_outputs())
    return dict(zip(names, session.run(None, feeds), strict=True))


def decode_on_onnx(session, tokens: np.ndarray, cache: dict | None = None) -> Iterator[int]:
    past, cache = 0, cache or {}
    while True:
        cache = call_decoder(session, tokens, past, cache)
        past, tokens = past + tokens.shape[1], cache["logits"][:, -1:].argmax(-1)
        yield tokens.item()


def count_same(*loops: Iterator[int]) -> int:
    return sum(a == b for a, b in islice(zip(*loops, strict=True), NEW_TOKENS))


def time_token(loop: Iterator[int]) -> float:
    """Return the seconds of one decoding step. The prefill is not timed."""
    next(loop)
    start = time.perf_counter()
    tokens = list(islice(loop, NEW_TOKENS))
    return (time.perf_counter() - start) / len(tokens)


def read_lines(seed: int) -> list[str]:
    return (models_folder(seed) / "sentences.txt").read_text().splitlines()


def measure_smol(folder: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    unseen = sorted({*read_lines(1)} - {*read_lines(0)})
    prompt = np.array([tokenizer.encode(". ".join(unseen))[:CONTEXT]])
    plain, int4, rounded = (
        open_session(folder / f"smol{kind}.onnx") for kind in ("", ".int4", ".rounded")
    )
    print("SmolLM2-135M-Instruct")
    same = count_same(decode_on_torch(model, prompt), decode_on_onnx(plain, prompt))
    show("tokens of the export that are PyTorch's", same, NEW_TOKENS, least=True)
    rounds = [
        [time_token(decode_on_torch(model, prompt))]
        + [time_token(decode_on_onnx(session, prompt)) for session in (plain, int4)]
        for _ in range(ROUNDS)
    ]
    rates = (1 / statistics.median(times) for times in zip(*rounds, strict=True))
    print("  tokens a second: torch {:.0f}, the export {:.0f}, int4 {:.0f}".format(*rates))
    speed_up = statistics.median(times[0] / times[2] for times in rounds)
    show("int4, times as fast as float32 on torch", speed_up, 4, least=True)
    lines = [np.array([tokenizer.encode(line)]) for line in unseen]
    expected, *others = (
        np.concatenate([call_decoder(s, line, 0, {})["logits"][0].argmax(-1) for line in lines])
        for s in (plain, int4, rounded)
    )
    for tokens, how in zip(others, ("without", "with"), strict=True):
        share = (tokens == expected).mean()
        print(f"  int4 {how} --data: next-token agreement {share:.1%} on {len(tokens):,} tokens")


def measure_whisper(folder: Path) -> None:
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    sound = 0.1 * np.sin(2000 * np.linspace(0, 3, 48_000) ** 2)  # a rising tone
    features = transformers.WhisperFeatureExtractor()(sound, sampling_rate=16_000).input_features
    feeds, start = {"input_features": features}, np.array([[model.config.decoder_start_token_id]])
    encoders = [folder / f"whisper{kind}.encoder.onnx" for kind in ("", ".int8")]
    print("whisper-tiny")
    same = count_same(
        decode_on_torch(model, start, encoder_outputs=model.get_encoder()(torch.tensor(features))),
        decode_on_onnx(
            open_session(folder / "whisper.onnx"), start, run(open_session(encoders[0]), feeds)
        ),
    )
    show("tokens of the export that are PyTorch's", same, NEW_TOKENS, least=True)
    show("int8 encoder, time over the export's", time_ratios(encoders, feeds)[1], 0.6)


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch)
        make_files(folder)
        with torch.inference_mode():
            measure_smol(folder)
            measure_whisper(folder)


if __name__ == "__main__":
    main()
