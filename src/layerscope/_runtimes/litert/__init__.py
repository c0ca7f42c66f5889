"""LiteRT, which was called TensorFlow Lite."""

from layerscope._readers.formats import TORCH_FORMATS
from layerscope._records import Advice, Traits
from layerscope._sessions.job import Runtime, Tool, deferred

RUNTIME = Runtime(
    name="litert",
    prepare=deferred(__name__, "prepare.prepare"),
    adapter=".litert",
    native_formats=("litert",),
    converts=TORCH_FORMATS,
    package="ai_edge_litert",
    distributions=("ai-edge-litert",),
    extra="litert",
    kernels=deferred(__name__, "kernels.time_kernels"),
    tool=Tool(
        "benchmark_model",
        "model.tflite",
        deferred(__name__, "program.build_flags"),
        times_layers=True,
        ignored_flags=r"Unconsumed cmdline flags:(.*)",
        note="benchmark_model makes its own random inputs, and counts memory from its own start.",
    ),
    traits=Traits(
        in_file_order=True, advice=(Advice("cpu-fallback", source="TensorFlow Lite GPU guide"),)
    ),
)
