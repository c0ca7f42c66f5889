"""What the user asked of the optimiser, checked before any long work."""

from dataclasses import dataclass
from typing import Any

from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike
from layerscope._onnx.rewrites import REWRITES
from layerscope._onnx.rewrites.activations import FINDERS, WRITERS
from layerscope._optimizer.engines import chosen_engines
from layerscope._optimizer.steps import PRECISIONS
from layerscope._request.target import check_precision_flags, parse_list

FREEZE = "freeze-initializers"


@dataclass(frozen=True)
class OptimizeOptions:
    """The fields are the flags of the same names. Build it with `of`."""

    engines: tuple[str, ...]
    missing_engines: tuple[str, ...] = ()
    apply: tuple[str, ...] = ()
    replace: tuple[str, ...] = ()
    int8: bool = False
    fp16: bool = False
    calibration: PathLike | None = None
    fix_shapes: bool = False
    runtime_ops: bool = False

    @classmethod
    def of(
        cls, only: Any = None, apply: Any = None, replace: Any = None, **flags: Any
    ) -> "OptimizeOptions":
        present, missing = chosen_engines(parse_list(only), flags.get("runtime_ops", False))
        forced = tuple(map(_forced, parse_list(apply)))
        flags |= {name: flags.get(name, False) or name in forced for name in PRECISIONS}
        check_precision_flags(flags["int8"], flags["fp16"], flags.get("calibration"))
        if isinstance(replace, dict):
            replace = [f"{old}={new}" for old, new in replace.items()]
        replacements = tuple(map(_replacement, parse_list(replace)))
        return cls(tuple(present), tuple(missing), forced, replacements, **flags)

    @property
    def rewrites(self) -> tuple[str, ...]:
        return tuple(name for name in self.apply if name in REWRITES)

    @property
    def required(self) -> tuple[str, ...]:
        """The steps that the result gets whether or not they are faster here."""
        precision = ["fp16"] * self.fp16 + ["int8"] * ("int8" in self.apply)
        return (*self.replace, *self.rewrites, *precision)


def _forced(name: str) -> str:
    known = (*REWRITES, FREEZE, *PRECISIONS)
    if name not in known:
        raise LayerscopeError(f"'{name}' is not a rewrite. Use one of: {', '.join(known)}.")
    return name


def _replacement(text: str) -> str:
    old, _, new = (
        part.strip().replace("_", "").replace("-", "") for part in text.lower().partition("=")
    )
    old, new = ("silu" if name == "swish" else name for name in (old, new))
    if old not in FINDERS or new not in WRITERS or old == new:
        raise LayerscopeError(
            f"Can't read --replace {text}. Write it like mish=relu, with one of "
            f"{', '.join(FINDERS)} on the left and another of {', '.join(WRITERS)} on the right."
        )
    return f"{old}={new}"
