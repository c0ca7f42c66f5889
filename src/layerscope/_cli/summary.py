from layerscope._cli import options as o
from layerscope._cli.command import report_command, switch

command = report_command(
    "summary",
    "Count each layer's shapes, parameters, MACs, FLOPs and memory.",
    o.MODEL,
    *o.LOADING,
    o.PROMPT,
    o.GENERATE,
    switch("train", "Add the cost of a training step."),
    switch("weights", "List each weight's statistics."),
    o.CHIP,
    o.PRECISION,
    o.STRICT,
    o.BUDGET,
    *o.ROWS,
    o.NO_FOLD,
    reads=["model"],
)
