"""A saved inference program, in one form for both of Paddle's file formats."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Variable(str):
    """The name of a tensor, as opposed to a setting that is text."""


class Declared(NamedTuple):
    """What the file says of a tensor. A free dimension is negative."""

    dims: tuple[int, ...] | None
    dtype: str | None


@dataclass(frozen=True, slots=True)
class Instruction:
    """As a Node, but with Variables for tensors. `blocks` are a branch's or a loop's."""

    op: str
    key: str
    args: Mapping[str, object]
    outputs: tuple[Variable, ...]
    path: str = ""
    in_place: bool = False
    blocks: "tuple[Block, ...]" = ()


class Block(NamedTuple):
    """The first result of a loop's body is the condition for the next trip."""

    inputs: tuple[Variable, ...]
    instructions: tuple[Instruction, ...]
    results: tuple[Variable, ...]

    def all_instructions(self) -> Iterator[Instruction]:
        for instruction in self.instructions:
            yield instruction
            for block in instruction.blocks:
                yield from block.all_instructions()


@dataclass(frozen=True)
class Program:
    """`stored` are the tensors of the weights file, each with whether it trains."""

    main: Block
    declared: Mapping[str, Declared]
    stored: Mapping[str, bool] = field(default_factory=dict)


def variables(item: object) -> list[Variable]:
    members = item if isinstance(item, list) else [item]
    return [member for member in members if isinstance(member, Variable)]
