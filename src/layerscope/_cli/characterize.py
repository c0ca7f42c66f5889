from layerscope._cli import options as o
from layerscope._cli.command import option, report_command, required, switch

command = report_command(
    "characterize",
    "Measure a runtime on a device once, so that --chip can predict any model's time there.",
    required(o.output("The profile to write, such as board.json.")),
    o.RUNTIME._replace(default="onnxruntime"),
    o.DEVICE,
    o.THREADS,
    o.PROVIDER,
    switch("fp16", "Measure in float16."),
    option("time_limit", float, "SECONDS", "Stop by then.")._replace(default=300),
    *o.ON_DEVICE,
    option("chip", str, "NAME", "The chip that --runtime rknn builds for."),
    reads=["output"],
)
