"""The command lines that apply a finding's advice."""

from typing import NamedTuple

from layerscope._base.shell import join_command


class Commands(NamedTuple):
    """`model` names the model and its inputs, and `target` holds the flags of where it ran.

    Without a `stem` for the output, the commands have placeholders for the user to fill in.
    """

    model: tuple[str, ...] = ("MODEL",)
    stem: str | None = None
    target: tuple[str, ...] = ()

    def optimize(self, *flags: str) -> str:
        output = f"{self.stem}.opt.onnx" if self.stem else "OUT.onnx"
        return join_command(
            ["layerscope", "optimize", *self.model, *self.target, "-o", output, *flags]
        )

    def export(self, suffix: str, *flags: str) -> str:
        output = f"{self.stem or 'OUT'}{suffix}"
        return join_command(["layerscope", "export", *self.model, *flags, "-o", output])
