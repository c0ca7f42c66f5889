"""Activations that cost far more than a ReLU, which merges into the convolution before it."""

import re
from collections.abc import Iterator

from layerscope._analysis.findings.context import OWN_RULE, RunContext
from layerscope._base.units import plural
from layerscope._records import Finding, Kernel

_COSTLY = {
    "mish": ("Mish", 0.05),
    "silu": ("SiLU", 0.10),
    "sigmoid": ("Sigmoid", 0.20),
    "gelu": ("GELU", 0.25),
    "hardswish": ("Hardswish", 0.25),
    "softplus": ("Softplus", 0.25),
    "elu": ("ELU", 0.25),
    "selu": ("SELU", 0.25),
}
"""The name of each, and the share of the time from which it is reported."""

_REPLACEABLE = ("mish", "silu")
_TRY_FIRST = " The command swaps it in, so that you can time the model before you train it."
_ZOO = "rknn_model_zoo's table of YOLOv5s with SiLU and with ReLU"
_ROCKCHIP = {"mish": "Rockchip's forum; RKNN Toolkit Trouble Shooting 1.7.5, ch. 9", "silu": _ZOO}


def costly_activation(case: RunContext) -> Iterator[Finding]:
    for function, (name, least) in _COSTLY.items():
        numbers = [n for n, kernel in enumerate(case.kernels) if kernel.function == function]
        if not case.matters(numbers, least):
            continue
        if not case.timed and not (case.unit == "NPU" and function in _REPLACEABLE):
            continue
        layers = case.within(_last_parts(case, numbers), "layer")
        message = (
            f"{name} takes {case.cost(numbers)}{layers}."
            if case.timed
            else f"The model has {name}{layers}, which costs an NPU more than ReLU."
        )
        yield _advised(case, function, numbers, message)


def _last_parts(case: RunContext, numbers: list[int]) -> list[int]:
    """An activation that is split into several kernels ends in its one product."""
    parts = r"(?i)softplus|tanh|sigmoid|logistic|(?<![a-z])(exp|add|log|log1p)_?(?![a-z])"
    ends = [n for n in numbers if not re.search(parts, _spelling(case.kernels[n]))]
    return ends or numbers


def _spelling(kernel: Kernel) -> str:
    return kernel.name.rpartition("/")[2] if kernel.op in (None, "unknown") else kernel.op or ""


def _advised(case: RunContext, function: str, numbers: list[int], message: str) -> Finding:
    saving = case.time(case.with_conversions(numbers))
    if function == "mish" and case.run.runtime == "onnxruntime" and case.unit == "CPU":
        return case.finding(
            "costly-activation",
            numbers,
            message=message,
            advice="Compute the same Mish from one sigmoid, since ONNX Runtime's Softplus is "
            "slow on a CPU. ReLU (--replace mish=relu) is faster still, but needs retraining.",
            effect="rounding",
            source="an identity: with p = sigmoid(x) and u = p(2 - p), Mish is x u / (2 - u)",
            saving_us=saving,
            flags="--apply mish-sigmoid",
        )
    if function == "sigmoid":
        return case.finding(
            "costly-activation",
            numbers,
            message=message,
            advice="Where it is part of a SiLU (x times sigmoid x), use ReLU; where it is a gate, "
            "use Hardsigmoid. Then retrain the model.",
            effect="retrain",
            source=OWN_RULE,
            saving_us=saving + case.time(case.where(lambda k: k.kind == "elementwise")),
        )
    merges = "" if case.run.runtime == "torch" else ", which merges into the layer before it"
    rockchip = case.run.runtime.startswith("rknn") or not case.timed
    return case.finding(
        "costly-activation",
        numbers,
        message=message,
        advice=f"Replace {_COSTLY[function][0]} with ReLU{merges}, and retrain the model."
        + (_TRY_FIRST if function in _REPLACEABLE and case.optimize else ""),
        effect="retrain",
        source=_ROCKCHIP.get(function, OWN_RULE) if rockchip else OWN_RULE,
        saving_us=saving,
        flags=f"--replace {function}=relu" if function in _REPLACEABLE else None,
    )


def fused_activation(case: RunContext) -> Iterator[Finding]:
    """RKNN 2 runs SiLU and Mish inside the convolution, so their own time can't be seen."""
    if not case.run.runtime.startswith("rknn"):
        return
    for function, spelling in (("silu", "swish|silu"), ("mish", "mish")):
        fused = re.compile(f"(?i)^conv.*(?:{spelling})")
        numbers = [n for n, kernel in enumerate(case.kernels) if fused.search(kernel.op or "")]
        if case.matters(numbers, 0.3):
            name, layers = _COSTLY[function][0], plural(len(numbers), "convolution")
            yield case.finding(
                "costly-activation",
                numbers,
                message=f"{name} is fused into {layers}{case.spent(numbers)}. "
                "Its own part of their time can't be seen.",
                advice=f"Replace {name} with ReLU and retrain the model. In place of SiLU, that "
                "made YOLOv5s 1.1 to 1.5 times as fast on Rockchip's NPUs.",
                effect="retrain",
                source=_ZOO,
                saving_us=None,
                flags=f"--replace {function}=relu",
            )
