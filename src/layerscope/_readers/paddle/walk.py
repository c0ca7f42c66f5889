"""Follows a saved program at given input sizes, with shapes and few values, to its nodes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from layerscope._base.errors import LayerscopeError
from layerscope._readers.paddle import detection, folding, shapes
from layerscope._readers.paddle.geometry import MismatchError
from layerscope._readers.paddle.nodes import UNRESOLVED, Node, Value
from layerscope._readers.paddle.program import Block, Instruction, Program, Variable
from layerscope._records import MAX_OPERATORS, Shape
from layerscope._request.inputs import MAX_ELEMENTS

Arguments = dict[str, Any]


class TensorArray(list[Value]):
    """Paddle's list of tensors, which loops append to."""


class Walk:
    """One pass through a program. With `as_saved`, the file's own shapes fit the inputs.

    `run` raises a MismatchError that names the operator, if one refuses its operands.
    """

    def __init__(self, program: Program, given: Mapping[str, Value], as_saved: bool) -> None:
        self.nodes: list[Node] = []
        self.notes: dict[str, None] = {}
        self.warnings: dict[str, None] = {}
        self._program, self._as_saved = program, as_saved
        self._known: dict[str, object] = dict(given)
        self._counts: Counter[str] = Counter()
        self._steps = 0

    def run(self, block: Block, inputs: Sequence[object] = ()) -> list[Any]:
        self._known.update(zip(block.inputs, inputs, strict=False))
        for instruction in block.instructions:
            self._count_step()
            args = {name: self._look_up(item) for name, item in instruction.args.items()}
            results = self._control(instruction, args)
            if results is None:
                results = self._operator(instruction, args)
            self._known.update(zip(instruction.outputs, results, strict=False))
        return [self._look_up(name) for name in block.results]

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps > MAX_OPERATORS:
            raise LayerscopeError(
                f"The model runs more than {MAX_OPERATORS:,} operators. Use a shorter input."
            )

    def _look_up(self, item: object) -> Any:
        if isinstance(item, Variable):
            if item not in self._known:  # set in a branch that was not taken
                self._known[item] = Value(item, None, None, "constant")
            return self._known[item]
        if isinstance(item, list) and item and isinstance(item[0], Variable):
            return [self._look_up(member) for member in item]
        return item

    def _control(self, instruction: Instruction, args: Arguments) -> Sequence[object] | None:
        """The results of an instruction that only branches or passes tensors on, else None."""
        match instruction.key:
            case "if":
                taken = instruction.blocks[
                    0 if self._is_true(instruction, args["condition"]) else 1 :
                ]
                return self.run(taken[0]) if taken else ()
            case "while":
                return self._loop(instruction, args["condition"], args.get("carried", ()))
            case "select_input":
                return [_select_input(args)]
            case "create_array" | "create_array_like":
                return [TensorArray()]
            case "assign" | "assign_out" if isinstance(args["x"], TensorArray):
                return [TensorArray(args["x"])]
        if "array" in args or isinstance(args.get("x"), TensorArray):
            return self._on_array(instruction, args)
        return None

    def _is_true(self, branch: Instruction, condition: Value) -> bool:
        if condition.data is None:
            text = "The model branches on its data. The first branch was counted each time."
            self.warnings[text] = None
            # The other branch may cost more, so this unknown operator makes a lower bound.
            self.nodes.append(Node(f"if:{self._steps}", "if", "if", branch.path, {}))
            condition.data = np.ones(condition.shape or (), bool)  # its negation is then known
        return bool(condition.data.all())

    def _loop(
        self, loop: Instruction, condition: Value, carried: Sequence[object]
    ) -> Sequence[object]:
        body, path, first = loop.blocks[0], loop.path, True
        while condition.data.all() if condition.data is not None else first:
            self._count_step()
            condition, *carried = self.run(body, carried)
            first = False
        if condition.data is None:
            text = "The length of a loop depends on the data, so only its first trips are counted."
            self.warnings[text] = None
            self.nodes.append(Node(f"while:{self._steps}", "while", "while", path, {}))
        return carried

    def _on_array(self, instruction: Instruction, args: Arguments) -> Sequence[object] | None:
        array = args.get("array", args.get("x"))
        array = array if isinstance(array, TensorArray) else TensorArray()
        node = Node("", "", "", "", args)
        with suppress(*UNRESOLVED):
            match instruction.key:
                case "array_length":
                    return [Value("length", (1,), "int64", "constant", np.array([len(array)]))]
                case "array_write":
                    index = len(array) if args["index"].data is None else node.ints("index")[0]
                    array[index : index + 1] = [args["x"]]
                    return [array]
                case "array_read" | "slice_array_dense" | "slice":
                    return [array[(node.ints("index") or node.ints("starts"))[0]]]
                case "array_to_tensor":
                    key = "stack" if args.get("use_stack") else "concat"
                    joined = {"x": list(array), "axis": args["axis"]}
                    return self._operator(replace(instruction, key=key), joined)
        return None

    def _operator(self, instruction: Instruction, args: Arguments) -> list[Value]:
        op, key = instruction.op, instruction.key
        self._counts[op] += 1
        name = f"{op}:{self._counts[op]}"
        declared = [self._program.declared[variable] for variable in instruction.outputs]
        outputs = [
            Value(f"{name}.{n}" if n else name, None, d.dtype) for n, d in enumerate(declared)
        ]
        node = Node(name, op, key, instruction.path, args, outputs, instruction.in_place)
        found = self._shapes(node)
        for index, (value, (dims, _)) in enumerate(zip(outputs, declared, strict=True)):
            value.shape = self._choose_shape(found[index] if index < len(found) else None, dims)
        detection.count_boxes(node)
        fixed = key in folding.MEASURES or all(v.role == "constant" for v in node.operands)
        if folding.fold(node) and fixed:
            for value in outputs:
                value.role = "constant"
        else:
            self.nodes.append(node)
        target = instruction.args.get("y" if key == "assign_out" else "x")
        if instruction.in_place and outputs and isinstance(target, Variable):
            self._known[target] = outputs[0]
        return outputs

    def _shapes(self, node: Node) -> Sequence[Shape]:
        try:
            found = shapes.RULES[node.key](node)
        except MismatchError as error:
            if self.notes or self.warnings:  # an assumption may be at fault, and not the input
                return ()
            where = f" in {node.path}" if node.path else ""
            raise MismatchError(f"{node.op}{where} {error}") from None
        except UNRESOLVED:
            return ()
        if node.key in detection.AT_MOST:
            text = f"The size that {node.op} returns depends on the data. The largest was counted."
            self.notes[text] = None
        return found

    def _choose_shape(self, found: Shape | None, declared: Shape | None) -> Shape | None:
        if found == () and declared == (1,):  # Paddle 2 had no scalars
            return declared
        shape = found if found is not None or not self._as_saved else declared
        if shape is None or not all(isinstance(size, int) and size >= 0 for size in shape):
            return None
        return shape if prod(shape) <= MAX_ELEMENTS**2 else None


def _select_input(args: Arguments) -> object:
    """The result of whichever of two branches ran. PIR lists the mask first."""
    if "mask" in args:
        mask, choices = args["mask"], args["x"]
    else:
        mask, *choices = (item for item in args.values() if isinstance(item, Value | TensorArray))
    return choices[-1 if mask.data is None else int(mask.data.item())]
