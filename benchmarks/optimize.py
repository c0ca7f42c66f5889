"""`optimize` against the three clean-up tools, on ONNX Runtime with one thread.

Every ratio comes from a bare timing loop of this script's own, not from layerscope's report.
"""

import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnx

import layerscope
from layerscope._onnx.demo_network import demo_network

SESSIONS, SECONDS = 3, 0.5
IMAGE = (1, 3, 224, 224)


def export(name: str, path: Path, **options: object) -> Path:
    import torch
    import torchvision

    torch.manual_seed(0)
    net = torchvision.models.get_model(name)
    for layer in net.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
            torch.nn.init.uniform_(layer.weight, 0.5, 1.5)
            torch.nn.init.normal_(layer.bias, std=0.1)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        net(torch.randn(8, *IMAGE[1:]))  # statistics that fit the weights, as after training
        example = (torch.zeros(IMAGE),)
        torch.onnx.export(net.eval(), example, path, dynamo=False, input_names=["x"], **options)
    return path


def peers(path: Path) -> dict[str, Path]:
    import onnxoptimizer
    import onnxsim
    import onnxslim

    tools = {
        "onnxsim": lambda model: onnxsim.simplify(model)[0],
        "onnxslim": onnxslim.slim,
        "onnxoptimizer": onnxoptimizer.optimize,
    }
    for name, tool in tools.items():
        onnx.save(tool(onnx.load(path)), path.with_suffix(f".{name}.onnx"))
    return {name: path.with_suffix(f".{name}.onnx") for name in tools}


def measure(files: dict[str, Path]) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """Each file's median time and first output. Files take turns, in several sessions each."""
    import onnxruntime  # after layerscope, which switches its telemetry off

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    times: dict[str, list[float]] = {name: [] for name in files}
    outputs = {}
    for _ in range(SESSIONS):
        sessions = {n: onnxruntime.InferenceSession(p, options) for n, p in files.items()}
        port = sessions["original"].get_inputs()[0]
        shape = [size if isinstance(size, int) else 1 for size in port.shape]
        feeds = {port.name: np.random.default_rng(1).standard_normal(shape, np.float32)}
        end = time.perf_counter() + SECONDS * len(files)
        while time.perf_counter() < end:
            for name, session in sessions.items():
                outputs[name] = session.run(None, feeds)[0]  # also refills the caches
                for _ in range(3):
                    start = time.perf_counter()
                    session.run(None, feeds)
                    times[name].append(time.perf_counter() - start)
    return {name: statistics.median(taken) for name, taken in times.items()}, outputs


def show(what: str, value: float, limit: float, form: str = ".2f") -> None:
    verdict = "met" if value <= limit else "MISSED"
    print(f"  {what:<36} {value:>8{form}}   target {limit:g} or less: {verdict}", flush=True)


def case(title: str, path: Path, limits: dict[str, float], **flags: object) -> None:
    result, start = path.with_suffix(".ours.onnx"), time.perf_counter()
    report = layerscope.optimize(path, output=result, threads=1, **flags)
    seconds = time.perf_counter() - start
    chosen = next(row for row in report.candidates if row.chosen)
    print(f"{title}: {chosen.name}, {report.candidates[0].nodes} to {chosen.nodes} nodes")
    others = {} if flags else peers(path)
    times, outputs = measure({"original": path, "ours": result, **others})
    error = np.linalg.norm(outputs["ours"] - outputs["original"])
    show("time over the original's", times["ours"] / times["original"], limits.get("time", 1.05))
    if others:
        best = min(others, key=times.__getitem__)
        show(f"time over {best}'s, the best", times["ours"] / times[best], 1.05)
    relative = error / np.linalg.norm(outputs["original"])
    show("relative L2 error", relative, limits.get("error", 1e-4), ".1e")
    if "nodes" in limits:
        show("nodes", len(onnx.load(result).graph.node), limits["nodes"], "d")
    if "seconds" in limits:
        show("seconds to optimise", seconds, limits["seconds"], ".0f")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(demo_network(), folder / "mish.onnx")
        case("Conv-Mish", folder / "mish.onnx", {"time": 0.35})
        free = {"x": {0: "batch"}}
        shuffle = export("shufflenet_v2_x0_5", folder / "shuffle.onnx", dynamic_axes=free)
        case("ShuffleNetV2 x0.5, dynamic batch", shuffle, {"time": 0.85})
        resnet = export("resnet18", folder / "resnet.onnx", do_constant_folding=False)
        case("ResNet-18, unfolded", resnet, {"nodes": 49, "seconds": 60})
        samples = folder / "samples.npy"
        np.save(samples, np.random.default_rng(0).standard_normal((32, *IMAGE[1:]), np.float32))
        limits = {"time": 0.45, "error": 0.1, "seconds": 60}
        case("ResNet-18, int8", resnet, limits, int8=True, calibration=samples)


if __name__ == "__main__":
    main()
