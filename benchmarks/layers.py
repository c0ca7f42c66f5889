"""Whether --layers names a planted fault, finds the harm in int8, and takes little time."""

import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import onnx
import onnxruntime
from _faults import KINDS, plant_fault, simplify
from _models import models_folder
from onnxruntime import quantization

import layerscope

CASES, ROUNDS = 20, 3
QUICK = {"layers": True, "threads": 1, "runs": 4, "warmup": 0}


def find_planted_faults(folder):
    path, copy = models_folder() / "ocr_cls.onnx", folder / "faulty.onnx"
    image, found = np.load(path.with_suffix(".npz"))["x"][:1], 0
    for seed in range(CASES):
        model = onnx.load(path)
        planted = plant_fault(model, KINDS[seed % len(KINDS)], np.random.default_rng(seed))
        simplify(model, copy)
        findings = layerscope.compare(path, copy, image, **QUICK).findings
        found += bool(findings) and findings[0].layers[0] == planted
    print(f"ocr_cls: the planted layer comes first in {found} of {CASES} cases (target: 19)")
    simplify(onnx.load(path), copy)
    findings = layerscope.compare(path, copy, image, **QUICK).findings
    print(f"ocr_cls: {len(findings)} findings without a fault (target: 0)")


def repair_int8(folder):
    """Quantise every operator of magika, and then again without the layers that are named."""
    path, copy = models_folder() / "magika.onnx", folder / "int8.onnx"
    samples, unseen = (np.load(models_folder(seed) / "magika.npz")["bytes"] for seed in (0, 1))

    def quantize(kept):
        batches = iter({"bytes": sample[None]} for sample in samples[:32])
        reader = type("Reader", (), {"get_next": lambda self: next(batches, None)})()
        settings = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(path, copy, reader, nodes_to_exclude=kept, **settings)
        return np.mean(classify(copy) == classify(path))

    def classify(file):
        run = onnxruntime.InferenceSession(file).run
        return np.array([run(None, {"bytes": sample[None]})[0].argmax() for sample in unseen[:200]])

    before = quantize([])
    np.savez(folder / "data.npz", bytes=samples[32:40])
    findings = layerscope.compare(path, copy, data=folder / "data.npz", **QUICK).findings
    named = [layer for finding in findings for layer in finding.layers]
    after = quantize(named)
    print(
        f"magika: agreement {before:.0%} in int8, {after:.0%} with {len(named)} layers in float; "
        f"{(after - before) / (1 - before):.0%} of the harm is removed (target: over 50%)"
    )


def time_resnet(folder):
    plain, lossy = folder / "resnet18.onnx", folder / "resnet18.int8.onnx"
    layerscope.export("torchvision:resnet18", runtime="onnxruntime", output=plain)
    np.save(folder / "images.npy", np.random.default_rng(0).normal(size=(4, 3, 224, 224)))
    flags = {"int8": True, "calibration": folder / "images.npy", "output": lossy}
    layerscope.export(plain, runtime="onnxruntime", **flags)
    for name, other in (("itself", plain), ("int8", lossy)):
        ratios = []
        for _ in range(ROUNDS):
            times = [time.perf_counter()]
            for layers in (False, True):
                layerscope.compare(plain, other, layers=layers)
                times.append(time.perf_counter())
            ratios.append((times[2] - times[1]) / (times[1] - times[0]))
        print(f"ResNet-18 against {name}: --layers takes {median(ratios):.2f}x (target: 1.5x)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for part in (find_planted_faults, repair_int8, time_resnet):
            part(Path(name))
