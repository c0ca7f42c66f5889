"""Drives rknn-toolkit2. Only the task "board" reaches a device, through the toolkit's own adb."""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path
from typing import Any


def build(toolkit: Any, request: dict[str, Any]) -> None:
    """The simulator runs only a model that was just built, so the outputs are taken now."""
    _checked("config", toolkit.config(target_platform=request["chip"]))
    names, shapes = list(request["shapes"]), list(request["shapes"].values())
    _checked("load_onnx", toolkit.load_onnx(request["model"], inputs=names, input_size_list=shapes))
    dataset = request["dataset"]
    _checked("build", toolkit.build(do_quantization=bool(dataset), dataset=dataset))
    _checked("export_rknn", toolkit.export_rknn(request["output"]))
    _checked("init_runtime", toolkit.init_runtime())
    _save_outputs(toolkit, request)


def analyse(toolkit: Any, request: dict[str, Any]) -> None:
    """List each tensor's own and accumulated relative error, and its peak on both sides."""
    import numpy as np

    build(toolkit, request)
    with np.load(request["inputs"]) as arrays:
        for name, array in arrays.items():
            np.save(name, array)
        inputs = [f"{name}.npy" for name in arrays]
    _checked("accuracy_analysis", toolkit.accuracy_analysis(inputs=inputs, output_dir="layers"))
    mapping = Path("layers/map_name_to_file.txt").read_text()
    files = dict(re.findall(r"(?m)^(.+?) +(\S+)\.txt *$", mapping))
    pattern = r"(?m)^\[\w+\] (.+?)(?: +\S+ \| (\S+) +\S+ \| (\S+))? *$"
    rows = []
    for name, entire, single in re.findall(pattern, Path("layers/error_analysis.txt").read_text()):
        figures = [np.nan] * 4
        if entire:
            golden, simulated = (
                np.load(f"layers/{side}/npy/{files[name]}.npy").astype(float)
                for side in ("golden", "simulator")
            )
            size = np.linalg.norm(golden) or 1.0
            peaks = (np.nan_to_num(np.abs(array).max()) for array in (golden, simulated))
            figures = [float(single) / size, float(entire) / size, *peaks]
        rows.append([name, *(float(x) if np.isfinite(x) else None for x in figures)])
    Path(request["output"]).with_name("analysis.json").write_text(json.dumps(rows))


def board(toolkit: Any, request: dict[str, Any]) -> None:
    _checked("load_rknn", toolkit.load_rknn(request["model"]))
    where = {"target": request["chip"], "device_id": request["serial"]}
    _checked("init_runtime", toolkit.init_runtime(**where, perf_debug=request["layers"]))
    toolkit.eval_perf(is_print=True, fix_freq=False)  # the board's clocks are its owner's to set
    if request["inputs"]:
        _save_outputs(toolkit, request)


def _save_outputs(toolkit: Any, request: dict[str, Any]) -> None:
    import numpy as np

    with np.load(request["inputs"]) as arrays:
        inputs = [arrays[f"arr_{place}"] for place in range(len(arrays))]
    outputs = toolkit.inference(inputs=inputs, data_format=["nchw"] * len(inputs))
    _checked("inference", outputs is None)
    np.savez(request["outputs"], *outputs)


def _checked(call: str, status: Any) -> None:
    if status:
        sys.exit(f"RKNN.{call} failed")


def main() -> None:
    from rknn.api import RKNN

    request = json.loads(Path("request.json").read_bytes())
    toolkit = RKNN(verbose=request["task"] == "build")
    try:
        {"build": build, "analyse": analyse, "board": board}[request["task"]](toolkit, request)
    finally:
        toolkit.release()
    Path("answer.json").write_text("{}")


if __name__ == "__main__":
    main()
