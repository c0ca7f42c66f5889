from pathlib import Path
from typing import Any

import layerscope
from layerscope._cli import options as o
from layerscope._cli.command import argument, option, report_command


def _sweep(models: list[str], **flags: Any) -> "layerscope.Report":
    what, *rest = models if models[0] in ("summary", "bench") else ["summary", *models]
    given = {name: value for name, value in flags.items() if value is not None}
    return layerscope.sweep(rest, command=what, **given)


command = report_command(
    _sweep,
    "Run summary or bench over many models, in parallel and resumably.",
    argument(
        "models",
        list[str],
        "[summary|bench] MODEL...",
        "What to run (summary by default), then models, quoted patterns such as "
        "'torchvision:resnet*' and 'models/*.onnx', or @FILE with one a line.",
    ),
    o.INPUT,
    *o.PREPARING,
    *o.BUILDING,
    option("jobs", int, "N", "Local processes for summary.", "--jobs", "-j"),
    option("scheduler", str, "ADDRESS", "Run on this Dask cluster."),
    option("store", Path, "FOLDER", "Keep each result here, and reuse those there."),
    *o.TARGETS,
    *o.TIMING,
    o.CHIP,
    o.STRICT,
    o.BUDGET,
    reads=["models"],
)
