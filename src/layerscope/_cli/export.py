from layerscope._cli import options as o
from layerscope._cli.command import option, report_command, required
from layerscope._runtimes import RUNTIMES

_RUNTIMES = ", ".join(name for name, runtime in RUNTIMES.items() if not runtime.export_refusal)

command = report_command(
    "export",
    "Convert a model for a runtime, and check the outputs of the file.",
    o.MODEL,
    required(option("runtime", str, "NAME", f"One of {_RUNTIMES}.")),
    required(o.output("The file to write.")),
    *o.LOADING,
    o.DYNAMIC,
    o.OUTPUTS,
    *o.DATA,
    o.MAX_DROP,
    o.LAYERS,
    *o.LOWER_PRECISION,
    o.CHIP,
    option("python", str, "PATH", "The interpreter that has rknn-toolkit2 or litert-torch."),
)
