from layerscope._cli import options as o
from layerscope._cli.command import report_command

command = report_command(
    "profile",
    "Measure the time of each layer beside its cost, and say what to change.",
    o.MODEL,
    *o.LOADING,
    *o.DATA,
    o.PROMPT,
    o.GENERATE,
    o.RUNTIME,
    o.DEVICE,
    o.THREADS,
    o.PROVIDER,
    *o.TIMING,
    o.CHIP,
    o.PRECISION,
    *o.LOWER_PRECISION,
    o.STRICT,
    o.BUDGET,
    *o.ROWS,
    o.NO_FOLD,
    reads=["model"],
)
