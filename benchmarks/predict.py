"""Characterizes this machine, and holds the predictions for 20 timm networks to their times.

    python benchmarks/predict.py [RUNTIME:THREADS ...]

None of the networks is used in the fit. Their exports are kept in the folder `LAYERSCOPE_TIMM`, or
in the cache. Each is timed in turn with the profile's reference network, whose time shows how far
the machine's speed has drifted since the profile was made.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from _process import once

import layerscope
from layerscope._measure.characterization.networks import REFERENCE, build_network
from layerscope._measure.characterization.to_onnx import build_onnx

EXPORTS = Path.home() / ".cache" / "layerscope-benchmarks" / "timm"
TARGETS = ("onnxruntime:1", "onnxruntime:2", "ncnn:1")
TRIES = 3
NETWORKS = """
    resnet18 resnet50 resnext50_32x4d mobilenetv2_100 mobilenetv3_large_100 efficientnet_b0
    tf_efficientnetv2_b0 regnety_008 mnasnet_100 convnext_nano selecsls42b cspdarknet53 hgnetv2_b0
    repghostnet_100 vit_small_patch32_224 deit_tiny_patch16_224 pit_ti_224 mixer_s32_224
    mobilevitv2_050 tiny_vit_5m_224
"""


def exported(name: str) -> Path:
    path = Path(os.environ.get("LAYERSCOPE_TIMM") or EXPORTS, name, "model.onnx")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        layerscope.export(f"timm:{name}", runtime="onnxruntime", output=path)
    return path


def characterize(profile: Path, runtime: str, threads: int) -> None:
    """Go on from where a busy machine stopped the command, as a user would."""
    for tries_left in reversed(range(TRIES)):
        try:
            layerscope.characterize(profile, runtime=runtime, threads=threads)
            return
        except layerscope.LayerscopeError as error:
            if not tries_left:
                raise
            print(f"  {error}", flush=True)


def measure(profile: Path, runtime: str, threads: int) -> dict[str, float]:
    """Time each network, at the speed that the machine had while the profile was made."""
    rows = json.loads(profile.read_bytes())["measurements"]
    usual = statistics.median(row["reference_us"] for row in rows)
    reference = profile.with_name("reference.onnx")
    reference.write_bytes(build_onnx(build_network(REFERENCE)).SerializeToString())
    times = {}
    for name in NETWORKS.split():
        models = [reference, exported(name)]
        gauge, run = layerscope.bench(models, runtime=runtime, threads=threads, runs=20).runs
        if run.error:
            print(f"  {name} does not run: {run.error}")
        else:
            times[name] = run.total_us * usual / gauge.total_us
    return times


def fit_macs(macs: dict[str, int], times: dict[str, float]) -> list[float]:
    """Return the errors of a rate for MACs, with each network left out of that fit in turn."""
    rates = {name: times[name] / macs[name] for name in times}
    return [
        statistics.geometric_mean(rate for other, rate in rates.items() if other != name) / own - 1
        for name, own in rates.items()
    ]


def describe(errors: list[float]) -> str:
    sizes = list(map(abs, errors))
    return (
        f"median {statistics.median(sizes):.1%}, {sum(size <= 0.1 for size in sizes)} of "
        f"{len(sizes)} within 10%, the worst {max(sizes):.0%}"
    )


def report_errors(profile: Path, times: dict[str, float]) -> None:
    forms = {"ONNX file": exported, "PyTorch module": "timm:{}".format}
    for form, model_of in forms.items():
        models = {n: layerscope.summary(model_of(n), chip=str(profile)).models[0] for n in times}
        errors = {name: models[name].prediction.latency_us / times[name] - 1 for name in times}
        held = sum(
            m.prediction.low_us <= times[n] <= m.prediction.high_us for n, m in models.items()
        )
        print(f"  From the {form}: {describe([*errors.values()])}; the interval holds for {held}")
        print("    " + ", ".join(f"{name} {error:+.0%}" for name, error in errors.items()))
    macs = {name: model.totals.macs for name, model in models.items()}
    print(f"  From MACs alone: {describe(fit_macs(macs, times))}")


def report_overhead(profile: Path) -> None:
    def call(model: object, **options: str) -> float:
        start = time.perf_counter()
        layerscope.summary(model, **options)
        return time.perf_counter() - start

    chip = str(profile)
    for model in (exported("resnet50"), exported("deit_tiny_patch16_224"), "timm:resnet50"):
        pairs = [(call(model), call(model, chip=chip)) for _ in range(11)]
        plain, predicting = map(min, zip(*pairs, strict=True))
        print(f"  summary({model}) takes {predicting / plain:.2f}x with the profile; target 1.2x")
    command = ["-m", "layerscope", "summary", str(exported("resnet50"))]
    pairs = [(once(command).seconds, once([*command, "--chip", chip]).seconds) for _ in range(5)]
    plain, predicting = map(min, zip(*pairs, strict=True))
    print(f"  The whole command takes {predicting / plain:.2f}x; target 1.2x")


def main() -> None:
    for name in NETWORKS.split():
        exported(name)
    print("Targets for onnxruntime:1: median 6%, 16 within 10%, the worst 30%, 17 in the interval")
    for target in sys.argv[1:] or TARGETS:
        runtime, threads = target.split(":")
        with tempfile.TemporaryDirectory() as folder:
            profile, start = Path(folder, "profile.json"), time.monotonic()
            characterize(profile, runtime, int(threads))
            errors = json.loads(profile.read_bytes())["errors"]
            print(
                f"{target}: {errors['networks']} networks in {time.monotonic() - start:.0f} s, "
                f"held-out median {errors['median']:.1%}, interval x{errors['interval']}"
            )
            report_errors(profile, measure(profile, runtime, int(threads)))
            if target == TARGETS[0]:
                report_overhead(profile)


if __name__ == "__main__":
    main()
