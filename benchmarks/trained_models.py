"""`optimize` on trained models, on ONNX Runtime with one thread. Arguments choose some models.

Every ratio comes from this script's own timing loop, and agreement from its own arithmetic, on
data made with another seed. The time to optimise is compared with that of the commit `BASELINE`.
"""

import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

import numpy as np
from _models import models_folder

import layerscope

BASELINE = "0688802"
SESSIONS, SECONDS = 3, 0.7
MIN_AGREEMENT = 0.975
Feeds = dict[str, np.ndarray]
Agreement = Callable[[np.ndarray, np.ndarray, Feeds], tuple[float, float]]
"""Gives how much of one sample's answer is the same, and how much there is."""


def top1(want: np.ndarray, got: np.ndarray, feeds: Feeds) -> tuple[float, float]:
    return want.argmax() == got.argmax(), 1


def characters(want: np.ndarray, got: np.ndarray, feeds: Feeds) -> tuple[float, float]:
    paths = (scores[0].argmax(-1) for scores in (want, got))
    a, b = (path[(path != 0) & (np.diff(path, prepend=0) != 0)].tolist() for path in paths)
    blocks = SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks), max(len(a), len(b))


def mask_overlap(want: np.ndarray, got: np.ndarray, feeds: Feeds) -> tuple[float, float]:
    return ((want > 0.3) & (got > 0.3)).sum(), ((want > 0.3) | (got > 0.3)).sum()


def pooled_cosine(want: np.ndarray, got: np.ndarray, feeds: Feeds) -> tuple[float, float]:
    a, b = (feeds["attention_mask"][0] @ tokens[0] for tokens in (want, got))
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b), 1


class Case(NamedTuple):
    """The targets are times over the original's. An int8 target of None is the lossless result."""

    data: str
    lossless: float
    agreement: Agreement | None = None
    int8: float | None = None


CASES = {
    "ocr4_rec": Case("ocr_rec.npz", 0.78, characters, 0.50),
    "ocr4_det": Case("ocr_det.npz", 0.83, mask_overlap, 0.60),
    "magika": Case("magika.npz", 0.90, top1, 0.48),
    "minilm": Case("minilm.npz", 1.0, pooled_cosine, 0.44),
    "ocr_cls": Case("ocr_cls.npz", 0.78, top1),
    "piper": Case("piper.npz", 0.85),
}


def read_samples(path: Path, case: Case) -> list[Feeds]:
    arrays = {name: array for name, array in np.load(path).items() if name != "labels"}
    if case.agreement is None:  # the file is one input
        return [arrays]
    count = len(next(iter(arrays.values())))
    return [{name: array[n : n + 1] for name, array in arrays.items()} for n in range(count)]


def open_session(path: Path):
    import onnxruntime  # after layerscope, which switches its telemetry off

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options)


def time_ratios(files: list[Path], feeds: Feeds) -> list[float]:
    """Each file's time over the first one's. They take turns, in several sessions each."""
    turns = []
    for _ in range(SESSIONS):
        sessions, end = list(map(open_session, files)), time.perf_counter() + SECONDS * len(files)
        while time.perf_counter() < end:
            turns.append([time_run(session, feeds) for session in sessions])
    return [statistics.median(turn[n] / turn[0] for turn in turns) for n in range(len(files))]


def time_run(session, feeds: Feeds) -> float:
    session.run(None, feeds)  # refills the caches
    start = time.perf_counter()
    session.run(None, feeds)
    return time.perf_counter() - start


def measure_agreement(files: list[Path], samples: list[Feeds], agreement: Agreement) -> float:
    sessions = list(map(open_session, files))
    parts = [agreement(*(s.run(None, feeds)[0] for s in sessions), feeds) for feeds in samples]
    same, total = np.sum(parts, axis=0)
    return same / total


def optimize(model: Path, output: Path, *flags: object, source: Path | None = None) -> float:
    """Run the command, from another `source` folder if given, and return its seconds."""
    words = ["optimize", model, "-o", output, "--threads", 1, "--save", output.with_suffix(".json")]
    env = {**os.environ, "PYTHONPATH": str(source)} if source else None
    command, start = [sys.executable, "-m", "layerscope", *words, *flags], time.perf_counter()
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"optimize failed on {model.name}:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start


def extract_baseline(folder: Path) -> Path | None:
    command = ["git", "-C", Path(__file__).parents[1], "archive", BASELINE, "src"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        print(f"Commit {BASELINE} is not in this copy, so the time to optimise has no baseline.")
        return None
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


def show(what: str, value: float, limit: float, least: bool = False) -> None:
    verdict = "met" if (value >= limit if least else value <= limit) else "MISSED"
    bound = "more" if least else "less"
    print(f"  {what:<46} {value:6.3f}   target {limit:.3g} or {bound}: {verdict}", flush=True)


def chosen(output: Path):
    return next(
        row for row in layerscope.load(output.with_suffix(".json")).candidates if row.chosen
    )


def run_case(name: str, case: Case, folder: Path, baseline: Path | None) -> None:
    model, data = models_folder() / f"{name}.onnx", models_folder() / case.data
    unseen, first = read_samples(models_folder(1) / case.data, case), folder / "input.npz"
    np.savez(first, **read_samples(data, case)[0])
    files = [model, folder / "lossless.onnx"]
    seconds = {"lossless": optimize(model, files[1], "-i", first)}
    if case.agreement:
        files.append(folder / "int8.onnx")
        seconds["int8"] = optimize(model, files[2], "--int8", "--data", data, "--max-drop", "2%")
    ratios = time_ratios(files, unseen[0])
    print(f"{name}: {'; '.join(chosen(file).name for file in files[1:])}")
    if chosen(files[1]).ratio is None:
        print("  The lossless file runs the original's kernels, so its ratio shows only noise.")
    if case.agreement and "int8" not in chosen(files[2]).steps:
        print("  No int8 mix was faster, so that file is a lossless one too.")
    show("lossless, time over the original's", ratios[1], case.lossless)
    if case.agreement:
        show("int8, time over the original's", ratios[2], case.int8 or ratios[1])
        agreement = measure_agreement([model, files[2]], unseen, case.agreement)
        show("int8, agreement on unseen data", agreement, MIN_AGREEMENT, least=True)
    if baseline:
        before = optimize(model, folder / "baseline.onnx", "-i", first, source=baseline)
        for kind, taken in seconds.items():
            title = f"{kind}, {taken:.0f} s to optimise over {before:.0f} s"
            show(title, taken / before, 0.5 if kind == "lossless" else 3)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        baseline = extract_baseline(Path(folder))
        for name in sys.argv[1:] or CASES:
            run_case(name, CASES[name], Path(folder), baseline)


if __name__ == "__main__":
    main()
