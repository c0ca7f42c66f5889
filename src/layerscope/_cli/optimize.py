from layerscope._cli import options as o
from layerscope._cli.command import option, report_command, required, switch

command = report_command(
    "optimize",
    "Write the fastest ONNX model that passes the checks.",
    o.MODEL,
    required(o.output("The ONNX file to write.")),
    *o.LOADING,
    option("runtime", str, "NAME", "Time on onnxruntime (the default), openvino, ncnn or rknn."),
    o.DEVICE,
    o.THREADS,
    o.PROVIDER,
    switch("fix_shapes", "Pin dynamic dimensions to the input's."),
    o.DYNAMIC,
    o.OUTPUTS,
    option(
        "only",
        list[str],
        "ENGINE",
        "Try only these: layerscope (with its rewrites), onnxsim, onnxslim, onnxoptimizer, "
        "onnxscript, onnx-ir, onnxruntime.",
    ),
    option(
        "apply",
        list[str],
        "REWRITE",
        "Make these even where they are no faster here: fold-batchnorm, focus-conv, "
        "spp-cascade, shuffle-gather, onehot-gather, pool-first, mish-sigmoid, fuse-hardswish, "
        "fuse-attention, fuse-layernorm, fuse-gelu, fold-scales, merge-convs, conv1d-2d, "
        "freeze-initializers, int8, fp16.",
    ),
    switch("runtime_ops", "Allow operators that only ONNX Runtime has."),
    *o.LOWER_PRECISION,
    switch("int4", "Store the weights in 4 bits, for ONNX Runtime. This changes the outputs."),
    *o.DATA,
    o.MAX_DROP,
    option("keep_float", list[str], "PATTERN", "Layers not to quantise, such as head.*"),
    option("time_limit", float, "SECONDS", "Stop the search, and write the best so far."),
    option(
        "replace", list[str], "OLD=NEW", "Swap an activation, such as mish=relu. Needs retraining."
    ),
    *o.TIMING,
    o.CHIP,
)
