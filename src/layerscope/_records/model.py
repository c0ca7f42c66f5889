"""What a model costs: the `models[]` of a report."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from layerscope._records.prediction import Prediction

Shape = tuple[int, ...]

Kind = Literal[
    "convolution",
    "matmul",
    "attention",
    "recurrent",
    "normalization",
    "activation",
    "softmax",
    "pooling",
    "elementwise",
    "reduction",
    "resize",
    "fourier",
    "quantize",
    "gather",  # embeddings and other look-ups, which read only what they return
    "copy",  # moves or fills memory without arithmetic: concat, pad, transpose, cast, reorder
    "view",  # touches no data: reshape, identity, shape arithmetic
    "unknown",
]

CONTRACTIONS: frozenset[Kind] = frozenset({"convolution", "matmul", "attention", "recurrent"})


@dataclass(frozen=True, slots=True)
class Port:
    """An input or output of the whole model."""

    name: str
    shape: Shape | None
    dtype: str | None


@dataclass(frozen=True, slots=True)
class WeightValues:
    """Statistics of the finite values of a weight. `zeros` is a share; the others are counts."""

    min: float | None
    max: float | None
    mean: float | None
    zeros: float | None
    nans: int = 0
    infinities: int = 0
    denormals: int = 0


@dataclass(frozen=True, slots=True)
class Weight:
    """A parameter or buffer of the layer `path`. A packed one has its unpacked shape."""

    name: str
    path: str
    shape: Shape
    dtype: str
    bytes: int
    buffer: bool = False
    trainable: bool = True
    values: WeightValues | None = None


@dataclass(frozen=True, slots=True)
class Operator:
    """The cost of one operator. The figures are None where it is uncounted.

    `inputs` and `outputs` name the tensors whose shapes are listed, and so hold the graph's edges.
    `dtype` is the data type of the first output.
    """

    name: str
    op: str
    kind: Kind
    path: str
    settings: str
    input_shapes: tuple[Shape | None, ...]
    output_shapes: tuple[Shape | None, ...]
    macs: int | None
    flops: int | None
    bytes_read: int | None
    bytes_written: int | None
    live_bytes: int | None
    function: str | None = None
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    dtype: str | None = None
    predicted_us: float | None = None


@dataclass(frozen=True, slots=True)
class Layer:
    """A module with all that is beneath it, over all its calls; the shapes are its first call's.

    The `own_` figures leave out the layers beneath, so they add up to the model's totals.
    `uncounted` operators make the other figures lower bounds.
    """

    path: str
    type: str
    parent: str | None
    depth: int
    settings: str
    calls: int
    input_shapes: tuple[Shape | None, ...]
    output_shapes: tuple[Shape | None, ...]
    params: int
    macs: int | None
    flops: int | None
    output_bytes: int | None
    bytes_read: int | None
    bytes_written: int | None
    live_bytes: int | None
    own_params: int
    own_macs: int
    own_flops: int
    uncounted: int = 0
    predicted_us: float | None = None


@dataclass(frozen=True, slots=True)
class Totals:
    params: int | None = None
    trainable_params: int | None = None
    buffers: int | None = None
    macs: int | None = None
    flops: int | None = None
    weight_bytes: int | None = None
    peak_activation_bytes: int | None = None
    bytes_read: int | None = None
    bytes_written: int | None = None


@dataclass(frozen=True, slots=True)
class Uncounted:
    op: str
    count: int


@dataclass(frozen=True, slots=True)
class Training:
    """What one training step adds to the forward pass."""

    backward_macs: int
    saved_activation_bytes: int | None
    gradient_bytes: int
    optimizer_bytes: Mapping[str, int]


@dataclass(frozen=True, slots=True)
class Decoding:
    """One more token for each sequence, after a prefill of `context` tokens."""

    context: int
    kv_cache_bytes: int | None
    step_macs: int
    step_flops: int


@dataclass(frozen=True, slots=True)
class Model:
    """`layers` is the tree in depth-first order, the model itself (path "") first.

    A model that could not be read, in a table of several, has only its name and `error`.
    """

    name: str
    framework: str | None = None
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    totals: Totals = Totals()
    uncounted: tuple[Uncounted, ...] = ()
    layers: tuple[Layer, ...] = ()
    operators: tuple[Operator, ...] = ()
    weights: tuple[Weight, ...] = ()
    weight_bytes_by_dtype: Mapping[str, int] = field(default_factory=dict)
    peak_layer: str | None = None
    training: Training | None = None
    decoding: Decoding | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    error: str | None = None
    prediction: Prediction | None = None
