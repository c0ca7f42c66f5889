"""Paddle: eager for a layer, and Paddle Inference for a saved model."""

from layerscope._sessions.job import Runtime, deferred

RUNTIME = Runtime(
    name="paddle",
    prepare=deferred(__name__, "prepare.prepare"),
    adapter=".paddle",
    native_formats=("paddle", "paddle-inference"),
    package="paddle",
    distributions=("paddlepaddle", "paddlepaddle-gpu"),
    extra="paddle",
    kernels=deferred(__name__, "kernels.time_kernels"),
    export_refusal="export writes no Paddle files. Use paddle.jit.save for that.",
)
