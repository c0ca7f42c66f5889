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
_TRY_FIRST = " The command replaces it, so that you can time the model before you train it."
_ZOO = "rknn_model_zoo's table of YOLOv5s with SiLU and with ReLU"
_ROCKCHIP = {"mish": "Rockchip's forum; RKNN Toolkit Trouble Shooting 1.7.5, ch. 9", "silu": _ZOO}


def costly_activation(context: RunContext) -> Iterator[Finding]:
    for function, (name, least) in _COSTLY.items():
        indices = [n for n, kernel in enumerate(context.kernels) if kernel.function == function]
        if not context.is_significant(indices, least):
            continue
        if not context.timed and not (context.unit == "NPU" and function in _REPLACEABLE):
            continue
        layers = context.count_suffix(_last_parts(context, indices), "layer")
        message = (
            f"{name} takes {context.describe_time(indices)}{layers}."
            if context.timed
            else f"The model has {name}{layers}, which costs an NPU more than ReLU."
        )
        yield _activation_finding(context, function, indices, message)


def _last_parts(context: RunContext, indices: list[int]) -> list[int]:
    """Keep one kernel for each activation: a split one ends in its only multiplication."""
    parts = r"(?i)softplus|tanh|sigmoid|logistic|(?<![a-z])(exp|add|log|log1p)_?(?![a-z])"
    ends = [n for n in indices if not re.search(parts, _spelling(context.kernels[n]))]
    return ends or indices


def _spelling(kernel: Kernel) -> str:
    return kernel.name.rpartition("/")[2] if kernel.op in (None, "unknown") else kernel.op or ""


def _activation_finding(
    context: RunContext, function: str, indices: list[int], message: str
) -> Finding:
    saving = context.time(indices)
    if function == "mish" and context.traits.slow_softplus and context.unit == "CPU":
        return context.make_finding(
            "costly-activation",
            indices,
            message=message,
            advice="Compute the same Mish from one sigmoid, since this runtime's Softplus is "
            "slow on a CPU. ReLU (--replace mish=relu) is faster still, but needs retraining.",
            effect="rounding",
            source="an identity: with p = sigmoid(x) and u = p(2 - p), Mish is x u / (2 - u)",
            saving_us=saving,
            flags=("--apply", "mish-sigmoid"),
        )
    if function == "sigmoid":
        return context.make_finding(
            "costly-activation",
            indices,
            message=message,
            advice="Where it is part of a SiLU (x times sigmoid x), use ReLU; where it is a gate, "
            "use Hardsigmoid. Then retrain the model.",
            effect="retrain",
            source=OWN_RULE,
            saving_us=saving,
        )
    merges = "" if context.traits.eager else ", which merges into the layer before it"
    rockchip = context.traits.rockchip_npu or not context.timed
    return context.make_finding(
        "costly-activation",
        indices,
        message=message,
        advice=f"Replace {_COSTLY[function][0]} with ReLU{merges}, and retrain the model."
        + (_TRY_FIRST if function in _REPLACEABLE and context.commands else ""),
        effect="retrain",
        source=_ROCKCHIP.get(function, OWN_RULE) if rockchip else OWN_RULE,
        saving_us=saving,
        flags=("--replace", f"{function}=relu") if function in _REPLACEABLE else None,
    )


def fused_activation(context: RunContext) -> Iterator[Finding]:
    """Report SiLU and Mish that RKNN 2 runs inside a convolution, where their time is hidden."""
    if not context.traits.rockchip_npu:
        return
    for function, spelling in (("silu", "swish|silu"), ("mish", "mish")):
        fused = re.compile(f"(?i)^conv.*(?:{spelling})")
        indices = [n for n, kernel in enumerate(context.kernels) if fused.search(kernel.op or "")]
        if context.is_significant(indices, 0.3):
            name, layers = (
                _COSTLY[function][0],
                plural(context.count_layers(indices), "convolution"),
            )
            yield context.make_finding(
                "costly-activation",
                indices,
                message=f"{name} is fused into {layers}{context.time_suffix(indices)}. "
                "Its own part of their time can't be seen.",
                advice=f"Replace {name} with ReLU and retrain the model. In place of SiLU, that "
                "made YOLOv5s 1.1 to 1.5 times as fast on Rockchip's NPUs.",
                effect="retrain",
                source=_ZOO,
                saving_us=None,
                flags=("--replace", f"{function}=relu"),
            )
