"""What `--data` costs against a plain loop, and whether the two give the same figures."""

import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from _models import models_folder
from _process import once
from onnx import TensorProto, helper
from PIL import Image

import layerscope

TIME_TARGET, MEMORY_TARGET, ROUNDS = 1.2, 1.1, 3
QUICK = {"threads": 1, "runs": 1, "warmup": 0}


def open_model(path: Path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def loop_over_images(folder: Path) -> float:
    session, hits = open_model(folder / "ocr_cls.onnx"), []
    for file in sorted((folder / "ocr_cls").glob("*/*.png")):
        pixels = np.asarray(Image.open(file).convert("RGB"), np.float32) / 127.5 - 1
        (scores,) = session.run(None, {"x": pixels.transpose(2, 0, 1)[None]})
        hits.append(scores.argmax() == int(file.parent.name))
    return float(np.mean(hits))


def loop_over_lines(folder: Path) -> float:
    session, data = open_model(folder / "ocr4_rec.onnx"), np.load(folder / "ocr_rec.npz")
    listed = session.get_modelmeta().custom_metadata_map["character"].splitlines()
    characters, errors = ["", *listed, " "], 0
    for line, label in zip(data["x"], data["labels"], strict=True):
        best = session.run(None, {"x": line[None]})[0][0].argmax(-1)
        text = "".join(characters[n] for n in best[np.diff(best, prepend=-1) != 0])
        row = np.arange(len(label) + 1)
        for character in text:  # the edit distance, a row at a time
            above, row = row, row + 1
            for column, other in enumerate(label):
                replaced = above[column] + (character != other)
                row[column + 1] = min(row[column + 1], row[column] + 1, replaced)
        errors += row[-1]
    return 1 - errors / sum(map(len, data["labels"]))


def timed(function, *arguments, **keywords):
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    return time.perf_counter() - start, result


def compare_with_loop(loop, model: Path, shape: str, rounds: int, **options) -> None:
    """Evaluation is the time that --data adds to `bench`."""
    ratios = []
    for _ in range(rounds):
        plain, expected = timed(loop, model.parent)
        without = timed(layerscope.bench, model, shape, **QUICK)[0]
        whole, report = timed(layerscope.bench, model, shape, **QUICK, **options)
        ratios.append((whole - without) / plain)
    found, ratio = report.runs[0].accuracy, float(np.median(ratios))
    same = "the same" if abs(found.value - expected) < 1e-9 else "DIFFERENT"
    print(f"{model.name}: {found.metric} {found.value:.4f}, a plain loop {expected:.4f}: {same}")
    print(
        f"  {ratio:.2f}x the loop's {plain:.1f} s on {found.samples} samples; "
        f"target {TIME_TARGET}: {'met' if ratio <= TIME_TARGET else 'MISSED'}"
    )


def peak_memory(folder: Path, count: int) -> float:
    """Return the peak of the larger process, the command's or its worker's, in MB."""
    for index in range(count):
        if not (file := folder / "photos" / str(index % 3) / f"{index}.jpg").exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / "photo.jpg", file)
    model, data = str(folder / "mean.onnx"), str(folder / "photos")
    return once(["-m", "layerscope", "bench", model, "--data", data, "--runs", "1"]).megabytes


def compare_memory() -> None:
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 3, 96, 96])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 3, 1, 1])
    graph = helper.make_graph([helper.make_node("GlobalAveragePool", ["x"], ["y"])], "g", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(model, folder / "mean.onnx")
        Image.new("RGB", (96, 96), "orange").save(folder / "photo.jpg")
        few, many = peak_memory(folder, 1_000), peak_memory(folder, 10_000)
    verdict = "met" if many / few <= MEMORY_TARGET else "MISSED"
    print(
        f"Memory: {few:.0f} MB for 1,000 images and {many:.0f} MB for 10,000, which is "
        f"{many / few:.2f}x; target {MEMORY_TARGET}: {verdict}"
    )


def main() -> None:
    compare_memory()  # first, as a child's peak starts at its parent's size
    folder = models_folder()
    images = {"data": folder / "ocr_cls", "preprocess": "mean=0.5,std=0.5"}
    compare_with_loop(loop_over_images, folder / "ocr_cls.onnx", "1x3x48x192", ROUNDS, **images)
    lines = folder / "ocr_rec.npz"
    compare_with_loop(loop_over_lines, folder / "ocr4_rec.onnx", "1x3x48x320", 1, data=lines)


if __name__ == "__main__":
    main()
