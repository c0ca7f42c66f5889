from layerscope._cli import options as o
from layerscope._cli.command import argument, report_command, switch

command = report_command(
    "compare",
    "Compare the cost, outputs, latency and memory of two models or reports.",
    argument("a", str, "A", "The model or saved report to start from."),
    argument("b", str, "B", "The one to compare with it."),
    *o.LOADING,
    *o.DATA,
    o.MAX_DROP,
    o.LAYERS,
    o.RUNTIME,
    o.DEVICE,
    o.THREADS,
    o.PROVIDER,
    o.limits(
        "max_regression",
        "PERCENT",
        "Exit 1 if latency, MACs or parameters rise by more than this, such as 5%. "
        "Or by name: latency=5%,macs=0%,params=0%,memory=10%.",
    ),
    switch("ignore_outputs", "The outputs are meant to differ: do not compare them."),
    *o.TIMING,
    o.CHIP,
    reads=["a", "b"],
)
