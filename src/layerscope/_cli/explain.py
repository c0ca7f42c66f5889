from layerscope._cli import options as o
from layerscope._cli.command import argument, option, report_command

command = report_command(
    "explain",
    """Read a vendor tool's timing log, rank its layers and say what to change.

    It knows the logs of RKNN 1 and 2, LiteRT's benchmark_model, ncnn, MNN, trtexec, ONNX Runtime,
    OpenVINO, Paddle-Lite, speed_benchmark_torch and ExecuTorch.
    """,
    argument("log", str, "LOG", "A timing log, or - for standard input."),
    o.CHIP,
    o.PRECISION,
    option("macs", str, "N", "The model's MACs, such as 64G, where there is no model."),
    option("model", str, "MODEL", "The model that was timed, to match the rows to.", "--model"),
    *o.LOADING,
    o.TOP,
    reads=["log", "model"],
)
