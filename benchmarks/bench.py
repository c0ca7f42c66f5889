"""`bench` against a bare timing loop, on ONNX Runtime with one thread."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import layerscope
from layerscope._onnx.demo_network import demo_network

PAIRS = 7
TOLERANCE = 0.05


def small_network() -> onnx.ModelProto:
    """One convolution, sized to take about 100 µs."""
    weight = numpy_helper.from_array(np.ones((32, 32, 3, 3), np.float32), "w")
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, 32, 28, 28]) for n in "xy")
    conv = helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4)
    graph = helper.make_graph([conv], "small", [x], [y], [weight])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def bare_loop_us(path: Path, seconds: float = 2.0) -> float:
    import onnxruntime  # after layerscope, which switches its telemetry off

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    random = np.random.default_rng(0)
    feeds = {i.name: random.standard_normal(i.shape, np.float32) for i in session.get_inputs()}
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(times) // 10 :]) * 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, model in (("small", small_network()), ("demo", demo_network())):
            path = Path(folder, f"{name}.onnx")
            onnx.save(model, path)
            pairs = [
                (layerscope.bench(path, threads=1).runs[0].latency_us.median, bare_loop_us(path))
                for _ in range(PAIRS)
            ]
            ratio = statistics.median(ours / bare for ours, bare in pairs)
            bare = statistics.median(bare for _, bare in pairs)
            verdict = "met" if abs(ratio - 1) <= TOLERANCE else "MISSED"
            print(f"{name}: {ratio:.3f}x a bare loop of {bare:,.0f} µs (within 5%: {verdict})")


if __name__ == "__main__":
    main()
