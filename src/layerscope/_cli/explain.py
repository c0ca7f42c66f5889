from layerscope._cli import options as o
from layerscope._cli.command import argument, option, report_command

command = report_command(
    "explain",
    """Read a vendor tool's timing log, rank its layers and say what to change.

    It knows the logs of RKNN 1 and 2, LiteRT, ncnn, MNN, trtexec, ONNX Runtime, OpenVINO,
    Paddle-Lite, PyTorch Mobile, ExecuTorch, torch.profiler, QNN, TFLite Micro, Horizon, Vela and
    llama-bench. It also reads any table or CSV that has a name column and a time column.
    """,
    argument("log", str, "LOG", "A timing log, or - for standard input."),
    o.CHIP,
    o.PRECISION,
    option("macs", str, "N", "The MACs of one sample, such as 64G, where there is no model."),
    option(
        "time_unit", str, "UNIT", "For a plain table that states none: ns, us, ms, s or cycles."
    ),
    option("model", str, "MODEL", "The model that was timed, to match the rows to.", "--model"),
    *o.LOADING,
    o.TOP,
    reads=["log", "model"],
)
