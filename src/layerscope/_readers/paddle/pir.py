"""Reads the JSON that Paddle 3 saves a program as.

Its keys are short: "#" is a kind, "%" a value's number, "A" attributes, "I" inputs, "O" outputs,
"TT" a type and "D" data.
"""

import json
import math
from typing import Any

from layerscope._readers.paddle.program import Block, Declared, Instruction, Program, Variable
from layerscope._readers.paddle.signatures import argument_names, plain_name

Json = dict[str, Any]

# fmt: off
_DTYPES = {
    "f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64", "i8": "int8",
    "ui8": "uint8", "i16": "int16", "i32": "int32", "i64": "int64", "index": "int64",
    "bool": "bool", "c64": "complex64", "c128": "complex128", "f8e4m3fn": "float8",
    "f8e5m2": "float8",
}
# fmt: on
_NOT_FINITE = {"INF": math.inf, "-INF": -math.inf, "NaN": math.nan}
_IGNORED = ("shadow_output", "set_parameter", "create_stack", "stack_create", "tuple_push")


def parse(content: bytes) -> Program:
    """Parse a program. Bad content raises one of `nodes.UNRESOLVED`."""
    parser = _Parser()
    main = parser.block(json.loads(content)["program"]["regions"][0]["blocks"][0])
    outputs = tuple(name for _, name in sorted(parser.fetched))
    main = Block(tuple(parser.fed), main.instructions, outputs)
    return Program(main, parser.declared, parser.stored)


def _attribute(entry: Json) -> Any:
    if entry["#"].endswith("a_array"):
        return [_attribute(item) for item in entry["D"]]
    if entry["#"].endswith("a_scalar"):
        return entry["D"][-1]
    return entry["D"] if "D" in entry else _NOT_FINITE.get(entry.get("VD", ""))


class _Parser:
    """A value is a Variable or a list of them, so making and splitting a list is no instruction."""

    def __init__(self) -> None:
        self.declared: dict[str, Declared] = {}
        self.stored: dict[str, bool] = {}
        self.fed: list[Variable] = []
        self.fetched: list[tuple[int, Variable]] = []
        self._values: dict[int, Any] = {0: None}

    def block(self, block: Json) -> Block:
        inputs = tuple(self._define(arg["#"], arg["TT"]) for arg in block.get("args", ()))
        instructions, results = [], ()
        for op in block["ops"]:
            if op["#"] == "p":
                self._parameter(op)
            elif op["#"].endswith(".yield"):
                results = tuple(self._values[operand["%"]] for operand in op["I"])
            elif instruction := self._operation(op):
                instructions.append(instruction)
        return Block(inputs, tuple(instructions), results)

    def _define(self, number: int, kind: Json, name: str | None = None) -> Any:
        self._values[number] = value = self._declare(name or f"%{number}", kind)
        return value

    def _declare(self, name: str, kind: Json) -> Any:
        if kind["#"].endswith("t_vec"):
            return [self._declare(f"{name}.{n}", member) for n, member in enumerate(kind["D"])]
        self.declared[name] = Declared(None, None)
        if kind["#"].endswith("t_dtensor"):
            dtype, dims = kind["D"][:2]
            dtype = _DTYPES.get(dtype["#"].rpartition("t_")[2])
            self.declared[name] = Declared(tuple(map(int, dims)), dtype)
        return Variable(name)

    def _parameter(self, op: Json) -> None:
        name = self._define(op["O"]["%"], op["O"]["TT"], str(op["A"][3]))
        _, frozen, trainable = op.get("OA") or (1, 0, 1)
        self.stored[name] = bool(trainable) and not frozen

    def _operation(self, op: Json) -> Instruction | None:
        dialect, _, name = op["#"].partition(".")
        attrs = {entry["N"]: _attribute(entry["AT"]) for entry in op.get("A", ())}
        operands = [self._values[operand["%"]] for operand in op.get("I", ())]
        results = op.get("O", ())
        if name in ("data", "feed"):
            self.fed.append(self._define(results[0]["%"], results[0]["TT"], str(attrs["name"])))
        elif name == "fetch":
            self.fetched.append((int(attrs.get("col", 0)), operands[0]))
        elif dialect in ("0", "builtin") and name in ("combine", "split", "slice"):
            members = [operands] if name == "combine" else operands[0][attrs.get("index", 0) :]
            self._values.update(zip((result["%"] for result in results), members, strict=False))
        else:
            made = [self._define(result["%"], result["TT"]) for result in results]
            return None if name in _IGNORED else self._instruction(op, attrs, operands, made)
        return None

    def _instruction(
        self, op: Json, attrs: Json, operands: list[object], made: list[Variable | list[Variable]]
    ) -> Instruction:
        dialect, _, name = op["#"].partition(".")
        key, in_place = plain_name(name) if dialect != "custom_op" else ("", False)
        if key == "while":
            operands = [operands[0], operands[1:]]
        names = iter(("condition", "carried")) if key == "while" else argument_names(key, attrs)
        scope = str(attrs.pop("struct_name", ""))
        return Instruction(
            name,
            key,
            {**dict(zip(names, operands, strict=False)), **attrs},
            tuple(v for value in made for v in (value if isinstance(value, list) else [value])),
            ".".join(filter(None, scope.split("/"))),
            in_place,
            tuple(self.block(b) for region in op.get("regions", ()) for b in region["blocks"]),
        )
