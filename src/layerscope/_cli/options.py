"""The flags that several commands share."""

from pathlib import Path

from layerscope._cli.command import Flag, argument, option, switch
from layerscope._runtimes import RUNTIMES


def limits(name: str, metavar: str, help: str) -> Flag:
    """Declare limits that add up when the flag is repeated, so that no gate is dropped."""
    flag = option(name, list[str], metavar, help)
    return flag._replace(convert=lambda given: ",".join(given) if given else None)


def output(help: str) -> Flag:
    return option("output", Path, "FILE", help, "--output", "-o")


MODEL = argument(
    "model",
    str,
    "MODEL",
    "A model file, net.py:Name, package.module:factory, torchvision:NAME, timm:NAME, hf:NAME or a "
    "folder with a config.json.",
)
INPUT = option(
    "input",
    list[str],
    "SHAPE",
    "[NAME=]SHAPE[:DTYPE] with the batch (1x3x224x224, input_ids=1x128:int64), a value "
    "(sr=16000), or a file such as data.npz or photo.jpg; once for each input."
    " [3x320x320] is a list of tensors.",
    "--input",
    "-i",
)
CHECKPOINT = option("checkpoint", Path, "FILE", "Load weights from a state_dict or safetensors.")
BUILDING = (
    option("arg", list[str], "KEY=VALUE", "An argument of the model's constructor.", "--arg"),
    switch("pretrained", "Download the model's trained weights."),
    option("class_", str, "NAME", "The transformers class to build for hf:.", "--class"),
    switch("trust", "Allow pickled models and code from a hub, which can do anything."),
)
PREPARING = (
    option(
        "preprocess",
        str,
        "SPEC",
        "How images become inputs: imagenet, yolo, or steps such as resize=256,crop=224,mean=0.5,"
        "std=0.5,bgr,letterbox.",
    ),
    option("tokenizer", str, "NAME", "For text: a tokenizer.json, its folder or a hub name."),
)
LOADING = (INPUT, *PREPARING, CHECKPOINT, *BUILDING)
DATA = (
    option(
        "data",
        str,
        "PATH",
        "Measure accuracy on these samples: a folder of images, WAV files or arrays, an .npz, "
        ".txt, .csv or .jsonl file, or FILE.py:FUNCTION.",
    ),
    option(
        "metric",
        str,
        "NAME",
        "top1, top5, cosine, ctc, mask, boxes, next-token or FILE.py:FUNCTION.",
    ),
    option("classes", str, "FILE", "The model's classes or characters in order, one on each line."),
)
LAYERS = switch("layers", "Find the layers where the outputs begin to differ.")
MAX_DROP = option("max_drop", str, "PERCENT", "The most that the metric may fall, such as 1%.")

TOP = option("top", int, "N", "Show only the N costliest rows.")
ROWS = (
    option("depth", int, "N", "Show the layer tree N levels deep."),
    switch("ops", "Show a row for each operator, in running order."),
    option("sort", str, "KEY", "Rank by macs, flops, params, time, memory, read, written or live."),
    TOP,
)
NO_FOLD = switch("no_fold", "List every block, even where equal blocks repeat.")._replace(
    keyword="fold", convert=lambda given: not given
)

STRICT = switch("strict", "Exit 1 if any operator is uncounted.")
BUDGET = limits(
    "budget", "LIMITS", "Exit 1 beyond macs=2G,params=12M,latency=20ms,memory=100MB,accuracy=95%."
)
CHIP = option(
    "chip",
    str,
    "NAME",
    "The target: a chip such as rk3588 or raspberry-pi-4, a profile from characterize, "
    "or a TOML file.",
)
PRECISION = option("precision", str, "DTYPE", "What the chip computes in, such as int8 or fp16.")

_RUNTIMES = f"One of {', '.join(RUNTIMES)}."
_DEVICES = "cpu, cuda[:N], adb[:SERIAL] or ssh:HOST."
_SEVERAL = "Repeat it or use commas for several."

RUNTIME = option("runtime", str, "NAME", f"{_RUNTIMES} The default is the model's own.")
DEVICE = option("device", str, "NAME", _DEVICES)._replace(default="cpu")
_PROVIDER = (
    "ONNX Runtime's execution provider, LiteRT's delegate, OpenVINO's device or ncnn's vulkan, "
    "with any options as NAME:KEY=VALUE,KEY=VALUE."
)
PROVIDER = option("provider", str, "NAME", _PROVIDER)
THREADS = option("threads", int, "N", "The runtime's threads.")
TARGETS = (
    option("runtime", list[str], "NAME", f"{_RUNTIMES} Or all. {_SEVERAL}"),
    option("provider", list[str], "NAME", f"{_PROVIDER} {_SEVERAL}"),
    option("device", list[str], "NAME", f"{_DEVICES} {_SEVERAL}"),
    option("threads", list[str], "N", f"The runtime's threads. {_SEVERAL}"),
)
BATCHES = option("batch", list[str], "N", f"The batch size. {_SEVERAL}")
SIZES = option("size", list[str], "N", f"An image's side or a sequence's length. {_SEVERAL}")
_PROMPT = "For a model that generates: the tokens of its prompt."
PROMPT = option("prompt", str, "N", _PROMPT)
PROMPTS = option("prompt", list[str], "N", f"{_PROMPT} {_SEVERAL}")
GENERATE = option("generate", int, "N", "For a model that generates: the new tokens.")
ON_DEVICE = (
    option("runner", Path, "PATH", "A benchmark program to run on the device."),
    option("python", str, "PATH", "The interpreter of a board, a provider or rknn-toolkit2."),
    option("cores", str, "LIST", "Pin to these cores, such as 4-7."),
)
TIMING = (
    option("warmup", int, "N", "Untimed runs first. The default is until the time is steady."),
    option("runs", int, "N", "Timed runs. The default fills about two seconds."),
    option("timeout", float, "SECONDS", "Stop a measurement after this long."),
    *ON_DEVICE,
)
LOWER_PRECISION = (
    switch("int8", "Quantise to 8 bits. This changes the outputs."),
    switch("fp16", "Convert to float16. This changes the outputs."),
    option("calibration", Path, "PATH", "Samples for --int8, in any form that --data takes."),
)
OUTPUTS = option(
    "outputs", list[str], "NAMES", "Keep only these outputs, or cut at these tensors or layers."
)
DYNAMIC = switch("dynamic", "Leave the batch and the image or sequence size free in an export.")
