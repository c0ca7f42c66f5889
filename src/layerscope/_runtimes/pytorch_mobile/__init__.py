"""PyTorch Mobile: TorchScript for the lite interpreter. It can't time layers."""

from layerscope._readers.formats import TORCH_FORMATS
from layerscope._sessions.job import Runtime, Tool, deferred

RUNTIME = Runtime(
    name="pytorch-mobile",
    prepare=deferred(__name__, "prepare.prepare"),
    adapter=".pytorch_mobile",
    native_formats=("pytorch-mobile",),
    converts=TORCH_FORMATS,
    package="torch",
    distributions=("torch",),
    extra="pytorch-mobile",
    tool=Tool(
        "speed_benchmark_torch",
        "model.ptl",
        deferred(__name__, "program.build_flags"),
        note="speed_benchmark_torch fills the inputs with ones.",
    ),
)
