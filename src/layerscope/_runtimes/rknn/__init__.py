"""Rockchip's NPUs, through the user's own rknn-toolkit2 in another interpreter."""

from layerscope._readers.formats import TORCH_FORMATS
from layerscope._records import Traits
from layerscope._sessions.job import Runtime, deferred

RUNTIME = Runtime(
    name="rknn",
    prepare=deferred(__name__, "prepare.prepare"),
    adapter=None,
    native_formats=("rknn",),
    converts=("onnx", *TORCH_FORMATS),
    install_hint="Install Rockchip's rknn-toolkit2 in another environment, and give its --python.",
    analyse_layers=deferred(__name__, "layer_errors.analyse_layers"),
    kernels=deferred(__name__, "toolkit.time_kernels"),
    toolkit=deferred(__name__, "toolkit.ToolkitProgram"),
    traits=Traits(rockchip_npu=True),
)
