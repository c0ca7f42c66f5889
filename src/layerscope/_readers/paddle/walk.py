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


class Array(list[Value]):
    """Paddle's list of tensors, which loops append to."""


class Walk:
    """`as_saved` says that the inputs have the sizes that the file's own shapes were made for.

    A MismatchError that leaves `run` says which operator refused what.
    """

    def __init__(self, program: Program, given: Mapping[str, Value], as_saved: bool) -> None:
        self.nodes: list[Node] = []
        self.notes: dict[str, None] = {}
        self.warnings: dict[str, None] = {}
        self._program, self._as_saved = program, as_saved
        self._known: dict[str, Any] = dict(given)
        self._counts: Counter[str] = Counter()
        self._steps = 0

    def run(self, block: Block, inputs: Sequence[Any] = ()) -> list[Any]:
        self._known.update(zip(block.inputs, inputs, strict=False))
        for instruction in block.instructions:
            self._count_step()
            args = {name: self._resolved(item) for name, item in instruction.args.items()}
            results = self._control(instruction, args)
            if results is None:
                results = self._operator(instruction, args)
            self._known.update(zip(instruction.outputs, results, strict=False))
        return [self._resolved(name) for name in block.results]

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps > MAX_OPERATORS:
            raise LayerscopeError(
                f"The model runs more than {MAX_OPERATORS:,} operators. Use a shorter input."
            )

    def _resolved(self, item: Any) -> Any:
        if isinstance(item, Variable):
            if item not in self._known:  # set in a branch that was not taken
                self._known[item] = Value(item, None, None, "constant")
            return self._known[item]
        if isinstance(item, list) and item and isinstance(item[0], Variable):
            return [self._resolved(member) for member in item]
        return item

    def _control(self, instruction: Instruction, args: dict[str, Any]) -> Sequence[Any] | None:
        """The results of an instruction that only steers or passes tensors on, else None."""
        match instruction.key:
            case "if":
                taken = instruction.blocks[0 if self._holds(args["condition"]) else 1 :]
                return self.run(taken[0]) if taken else ()
            case "while":
                return self._loop(instruction, args["condition"], args.get("carried", ()))
            case "select_input":
                return [_selected(args)]
            case "create_array" | "create_array_like":
                return [Array()]
            case "assign" | "assign_out" if isinstance(args["x"], Array):
                return [Array(args["x"])]
        if "array" in args or isinstance(args.get("x"), Array):
            return self._on_array(instruction, args)
        return None

    def _holds(self, condition: Value) -> bool:
        if condition.data is None:
            text = "The model branches on its data. The first branch was counted each time."
            self.warnings[text] = None
            condition.data = np.ones(condition.shape or (), bool)  # its negation is then known
        return bool(condition.data.all())

    def _loop(self, loop: Instruction, condition: Value, carried: Sequence[Any]) -> Sequence[Any]:
        body, path, first = loop.blocks[0], loop.path, True
        while condition.data.all() if condition.data is not None else first:
            self._count_step()
            condition, *carried = self.run(body, carried)
            first = False
        if condition.data is None:
            text = "A loop of the model ends by its data, so its later trips are uncounted."
            self.warnings[text] = None
            self.nodes.append(Node(f"while:{self._steps}", "while", "while", path, {}))
        return carried

    def _on_array(self, instruction: Instruction, args: dict[str, Any]) -> Sequence[Any] | None:
        array = args.get("array", args.get("x"))
        array = array if isinstance(array, Array) else Array()
        node = Node("", "", "", "", args)
        with suppress(*UNRESOLVED):
            match instruction.key:
                case "array_length":
                    return [Value("length", (1,), "int64", "constant", np.array([len(array)]))]
                case "array_write":
                    place = len(array) if args["index"].data is None else node.ints("index")[0]
                    array[place : place + 1] = [args["x"]]
                    return [array]
                case "array_read" | "slice_array_dense" | "slice":
                    return [array[(node.ints("index") or node.ints("starts"))[0]]]
                case "array_to_tensor":
                    key = "stack" if args.get("use_stack") else "concat"
                    joined = {"x": list(array), "axis": args["axis"]}
                    return self._operator(replace(instruction, key=key), joined)
        return None

    def _operator(self, instruction: Instruction, args: dict[str, Any]) -> list[Value]:
        op, key = instruction.op, instruction.key
        self._counts[op] += 1
        name = f"{op}:{self._counts[op]}"
        declared = [self._program.declared[variable] for variable in instruction.outputs]
        outputs = [
            Value(f"{name}.{n}" if n else name, None, d.dtype) for n, d in enumerate(declared)
        ]
        node = Node(name, op, key, instruction.path, args, outputs, instruction.in_place)
        found = self._shapes(node)
        for place, (value, (dims, _)) in enumerate(zip(outputs, declared, strict=True)):
            value.shape = self._settled(found[place] if place < len(found) else None, dims)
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
            text = f"How much {node.op} returns depends on the data, and was taken at its largest."
            self.notes[text] = None
        return found

    def _settled(self, found: Shape | None, declared: Shape | None) -> Shape | None:
        if found == () and declared == (1,):  # Paddle 2 had no scalars
            return declared
        shape = found if found is not None or not self._as_saved else declared
        if shape is None or not all(isinstance(size, int) and size >= 0 for size in shape):
            return None
        return shape if prod(shape) <= MAX_ELEMENTS**2 else None


def _selected(args: Mapping[str, Any]) -> Any:
    """The result of whichever of two branches ran. PIR lists the mask first."""
    if "mask" in args:
        mask, choices = args["mask"], args["x"]
    else:
        mask, *choices = (item for item in args.values() if isinstance(item, Value | Array))
    return choices[-1 if mask.data is None else int(mask.data.item())]
