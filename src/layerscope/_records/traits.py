"""What the analysis knows about a runtime or a vendor's tool. It is not saved in reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from layerscope._records.verdicts import Effect


@dataclass(frozen=True, slots=True)
class Advice:
    """A vendor's own remedy for a finding.

    It applies when the kernels whose type matches the pattern `operators` take most of the
    finding's time. A field that is None keeps the general wording of the rule.
    """

    rule: str
    text: str | None = None
    source: str | None = None
    effect: Effect | None = None
    operators: str = ""


@dataclass(frozen=True, slots=True)
class Traits:
    """How a runtime behaves. The defaults describe one that nothing special is known about."""

    eager: bool = False
    """It runs each operator by itself, and fuses none."""
    slow_softplus: bool = False
    """Its Softplus is slow on a CPU."""
    fast_int8: bool = False
    """On a CPU it runs the int8 files of `optimize` with integer kernels."""
    portable_kernels: bool = False
    """What no delegate takes runs in unoptimised reference kernels."""
    fast_post_processing: bool = False
    """Its own detection kernels are faster than an application's code."""
    rockchip_npu: bool = False
    """It runs on a Rockchip NPU, which is built for int8 and fuses activations."""
    cpu_by_default: bool = False
    """A log that names no unit ran on the CPU."""
    in_file_order: bool = False
    """It runs convolutions and matrix multiplications in the order of the model file."""
    counts_calls: bool = False
    """A row of its log may stand for all the layers of one type, which `calls` counts."""
    prints_no_total: bool = False
    """Its log has no total, so a log that is cut short looks complete."""
    precision_hint: str = ""
    """Why the precision matters, for a log that does not state it."""
    channel_multiples: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """For each precision, the multiples to which input and output channels are padded."""
    advice: tuple[Advice, ...] = ()
    """The first that fits a finding is used."""
