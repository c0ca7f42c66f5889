from layerscope._cli import options as o
from layerscope._cli.command import argument, report_command

command = report_command(
    "bench",
    "Measure latency and memory of models and runtimes side by side.",
    argument("models", list[str], "MODEL...", "One or more models."),
    *o.LOADING,
    *o.DATA,
    *o.TARGETS,
    o.BATCHES,
    o.SIZES,
    *o.TIMING,
    o.BUDGET,
    o.CHIP,
    *o.LOWER_PRECISION,
    reads=["models"],
)
