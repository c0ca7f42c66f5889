"""Times `layerscope summary` on one network in each deployed format, against its ONNX file.

python benchmarks/count_deployed.py
"""

import sys
import tempfile
from pathlib import Path

from _process import once
from count_onnx import show_ratio

LAYERS, WIDTH, REPEATS = 200, 128, 5


def build(folder: Path) -> dict[str, Path]:
    """Write a chain of matrix products with the builders that the tests use."""
    sys.path.insert(0, str(Path(__file__).parents[1]))
    sys.modules["openvino_telemetry"] = None
    import openvino

    from tests.models import products
    from tests.readers.litert.build import Sketch
    from tests.readers.ncnn.build import write

    source = products(folder / "m.onnx", [f"layer{n}" for n in range(LAYERS)], WIDTH)
    openvino.save_model(openvino.Core().read_model(source), folder / "ir.xml")
    sketch, lines = Sketch(), [f"Input >x0 0={WIDTH}"]
    sketch.tensor("x0", [1, WIDTH])
    for n in range(LAYERS):
        sketch.dense(f"x{n}", f"x{n + 1}", WIDTH)
        lines.append(f"InnerProduct x{n}>x{n + 1} 0={WIDTH} 2={WIDTH**2}")
    return {
        "ONNX": source,
        "LiteRT": sketch.graph("x0", f"x{LAYERS}").save(folder),
        "ncnn": write(folder, *lines, weights=bytes(LAYERS * (4 + 4 * WIDTH**2))),
        "OpenVINO": folder / "ir.xml",
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = build(Path(folder))
        rounds = [
            {name: once(["-m", "layerscope", "summary", str(path)]) for name, path in files.items()}
            for _ in range(REPEATS)
        ]
    best = {name: min(times[name] for times in rounds) for name in files}
    for name in list(files)[1:]:
        show_ratio(f"{name} summary, time against ONNX", best[name], best["ONNX"], 1)


if __name__ == "__main__":
    main()
