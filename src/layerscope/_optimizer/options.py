"""What the user asked of the optimiser, checked before any long work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Self

from layerscope._base.errors import LayerscopeError
from layerscope._onnx.rewrites import REWRITES
from layerscope._onnx.rewrites.activations import FINDERS, WRITERS
from layerscope._optimizer.engines import OWN_ENGINE, Engine, select_engines
from layerscope._optimizer.steps import Float16, Int4, Quantize, Replace, Rewrite, Step
from layerscope._request.data.options import Data, DataOptions
from layerscope._request.target import check_precision_flags, parse_list

FREEZE = "freeze-initializers"


@dataclass(frozen=True)
class OptimizeOptions:
    """The flags of `optimize`. The result gets the `required` steps even if they are no faster."""

    engines: tuple[Engine, ...]
    missing_engines: tuple[Engine, ...] = ()
    required: tuple[Step, ...] = ()
    apply: tuple[str, ...] = ()
    int8: bool = False
    calibration: Data | None = None
    fix_shapes: bool = False
    runtime_ops: bool = False
    only: bool = False  # the engines were named, so none is skipped
    data: DataOptions | None = None
    keep_float: tuple[str, ...] = ()
    time_limit: float | None = None

    @classmethod
    def parse(
        cls,
        only: str | Sequence[str] | None = None,
        apply: str | Sequence[str] | None = None,
        replace: str | Sequence[str] | Mapping[str, str] | None = None,
        *,
        int8: bool = False,
        fp16: bool = False,
        int4: bool = False,
        calibration: Data | None = None,
        fix_shapes: bool = False,
        runtime_ops: bool = False,
        data: DataOptions | None = None,
        keep_float: str | Sequence[str] | None = None,
        time_limit: float | None = None,
    ) -> Self:
        engines = select_engines(parse_list(only), runtime_ops)
        names = tuple(map(_check_step_name, parse_list(apply)))
        int8, fp16 = int8 or Quantize.name in names, fp16 or Float16.name in names
        if int4 and (int8 or fp16):
            other = "--int8" if int8 else "--fp16"
            raise LayerscopeError(f"--int4 and {other} exclude each other. Choose one.")
        check_precision_flags(int8 or int4, fp16, calibration)
        if keep_float and not (int8 or int4):
            raise LayerscopeError(
                "--keep-float is for --int8 or --int4. Add one of those or leave this out."
            )
        if time_limit is not None and not (isinstance(time_limit, Real) and time_limit > 0):
            raise LayerscopeError(f"--time-limit takes a number of seconds, not {time_limit}.")
        if isinstance(replace, Mapping):
            replace = [f"{old}={new}" for old, new in replace.items()]
        required: list[Step] = [*map(_parse_replacement, parse_list(replace))]
        required += [Rewrite(name, forced=True) for name in REWRITES if name in names]
        required += [Float16()] if fp16 else [Quantize()] if Quantize.name in names else []
        required += [Int4()] * int4
        if int4 and data and data.max_drop is None:  # the usual 1% would leave no layer in 4 bits
            data = DataOptions(data.data, data.metric, 1.0, data.classes)
        return cls(
            engines=tuple(engine for engine in engines if engine.is_installed()),
            missing_engines=tuple(engine for engine in engines if not engine.is_installed()),
            required=tuple(required),
            apply=names,
            int8=int8,
            calibration=calibration,
            fix_shapes=fix_shapes,
            only=bool(only),
            data=data,
            keep_float=tuple(parse_list(keep_float)),
            time_limit=time_limit,
            runtime_ops=runtime_ops or any(REWRITES[n].runtime_ops for n in names if n in REWRITES),
        )

    @property
    def quantizes(self) -> bool:
        """Whether the quantiser needs some of the samples, which then can't measure accuracy."""
        return self.int8 or Int4() in self.required

    @property
    def rewrites(self) -> list[Rewrite]:
        """The rewrites to try, in the order in which they must be applied."""
        return [
            Rewrite(name, name in self.apply)
            for name, rewrite in REWRITES.items()
            if name in self.apply
            or (OWN_ENGINE in self.engines and (self.runtime_ops or not rewrite.runtime_ops))
        ]


def _check_step_name(name: str) -> str:
    known = (*REWRITES, FREEZE, Quantize.name, Float16.name)
    if name not in known:
        raise LayerscopeError(f"'{name}' is not a rewrite. Use one of: {', '.join(known)}.")
    return name


def _parse_replacement(text: str) -> Replace:
    old, _, new = (
        part.strip().replace("_", "").replace("-", "") for part in text.lower().partition("=")
    )
    old, new = ("silu" if name == "swish" else name for name in (old, new))
    if old not in FINDERS or new not in WRITERS or old == new:
        raise LayerscopeError(
            f"Can't read --replace {text}. Write it like mish=relu, with one of "
            f"{', '.join(FINDERS)} on the left and another of {', '.join(WRITERS)} on the right."
        )
    return Replace(old, new)
