"""Reads the protobuf that Paddle 1 and 2 save a program as (.pdmodel)."""

from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from layerscope._readers.paddle import legacy_names
from layerscope._readers.paddle.messages import DTYPES, decode_message
from layerscope._readers.paddle.program import Block, Declared, Instruction, Program, Variable

_DENSE_TENSOR = 7
_TAKE_LISTS = ("concat", "stack", "add_n", "einsum", "meshgrid")


def parse(content: bytes) -> Program:
    """Parse a program. Raises LookupError or ValueError if the bytes are not one."""
    blocks = decode_message("Program", content).blocks
    named = [(op.type, *(s.name for s in op.inputs)) for block in blocks for op in block.ops]
    named += [tuple(var.name for var in block.vars) for block in blocks]
    if not all(isinstance(name, str) for names in named for name in names):
        raise ValueError("a name is not text")
    declared, stored = {}, {}
    for var in (var for block in blocks for var in block.vars):
        declared[var.name] = Declared(None, None)
        if var.type.kind == _DENSE_TENSOR:
            tensor = var.type.dense.tensor
            declared[var.name] = Declared(tuple(tensor.dims), DTYPES.get(tensor.dtype))
            if var.persistable:
                stored[var.name] = True
    ops = blocks[0].ops
    main = Block(_graph_ports(ops, "feed"), _instructions(blocks, 0), _graph_ports(ops, "fetch"))
    return Program(main, declared, stored)


def _graph_ports(ops: Sequence[Message], kind: str) -> tuple[Variable, ...]:
    ends = sorted((op for op in ops if op.type == kind), key=lambda op: _attributes(op)["col"])
    return tuple(
        Variable((op.outputs if kind == "feed" else op.inputs)[0].arguments[0]) for op in ends
    )


def _instructions(blocks: Sequence[Message], number: int) -> tuple[Instruction, ...]:
    ops = (op for op in blocks[number].ops if op.type not in ("feed", "fetch"))
    return tuple(_instruction(op, blocks, number) for op in ops)


def _instruction(op: Message, blocks: Sequence[Message], within: int) -> Instruction:
    key, attrs = legacy_names.OPERATORS.get(op.type, op.type), _attributes(op)
    operands: dict[str, object] = {}
    for slot in op.inputs:
        if names := list(map(Variable, slot.arguments)):
            name = legacy_names.operand(op.type, slot.name)
            is_list = len(names) > 1 or (name == "x" and key in _TAKE_LISTS)
            operands[name] = names if is_list else names[0]
    outputs = _outputs(op)
    args = {**operands, **{name: value for name, value in attrs.items() if name not in operands}}
    if key == "array_write":
        args["array"] = outputs[0]
    if key not in ("if", "while"):
        return Instruction(op.type, key, args, outputs)
    if attrs["sub_block"] <= within:
        raise ValueError("a block contains itself")
    # A block writes straight to the variables around it, so nothing is passed in or out.
    results = (args["condition"],) if key == "while" else ()
    body = Block((), _instructions(blocks, attrs["sub_block"]), results)
    return Instruction(op.type, key, {"condition": args["condition"]}, (), blocks=(body,))


def _outputs(op: Message) -> tuple[Variable, ...]:
    """List the results, without the statistics that BatchNorm returns under their own names."""
    order, given = legacy_names.RESULTS, {name for slot in op.inputs for name in slot.arguments}
    slots = sorted(op.outputs, key=lambda s: order.index(s.name) if s.name in order else len(order))
    return tuple(
        Variable(name)
        for slot in slots
        for name in slot.arguments
        if slot.name in order or name not in given
    )


def _attributes(op: Message) -> dict[str, Any]:
    found = {}
    for attr in op.attrs:
        fields = [(field.name, value) for field, value in attr.ListFields() if field.name != "name"]
        found[attr.name] = _value(*fields[0]) if fields else []
    return legacy_names.attributes(op.type, found)


def _value(field: str, value: Any) -> object:
    match field:
        case "s":
            return value.decode(errors="replace")
        case "var":
            return Variable(value)
        case "vars":
            return list(map(Variable, value))
        case "scalar":
            return value.r or value.i or value.b
        case "scalars":
            return [_value("scalar", member) for member in value]
    return value if isinstance(value, int | float) else list(value)
