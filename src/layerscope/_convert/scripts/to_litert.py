"""Converts a torch.export file with litert-torch."""

import json
from pathlib import Path


def main() -> None:
    import litert_torch
    import torch

    request = json.loads(Path("request.json").read_bytes())
    program = torch.export.load(request["model"])
    litert_torch.convert(program.module(), program.example_inputs[0]).export(request["output"])
    Path("answer.json").write_text("{}")


if __name__ == "__main__":
    main()
