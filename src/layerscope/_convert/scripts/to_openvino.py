"""Saves an ONNX file as OpenVINO's .xml and .bin, at fixed input shapes."""

import json
import sys
from pathlib import Path


def main() -> None:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    request = json.loads(Path("request.json").read_bytes())
    model = openvino.Core().read_model(request["model"])
    model.reshape({name: openvino.PartialShape(dims) for name, dims in request["shapes"].items()})
    openvino.save_model(model, request["output"], compress_to_fp16=request["fp16"])
    Path("answer.json").write_text("{}")


if __name__ == "__main__":
    main()
