"""The parts of Paddle's protobuf messages that are read, so that Paddle need not be installed."""

import functools
from collections.abc import Mapping

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message

# Each field is name:number:type, and * marks a repeated one. The numbers are framework.proto's.
_MESSAGES = {
    "Program": "blocks:1:Block*",
    "Block": "vars:3:Var* ops:4:Op*",
    "Var": "name:1:string type:2:Type persistable:3:bool",
    "Type": "kind:1:int32 dense:3:Dense",
    "Dense": "tensor:1:Tensor",
    "Tensor": "dtype:1:int32 dims:2:int64*",
    "Op": "inputs:1:Slot* outputs:2:Slot* type:3:string attrs:4:Attr*",
    "Slot": "name:1:string arguments:2:string*",
    "Scalar": "b:2:bool i:3:int64 r:4:double",
    "Attr": """name:1:string i:3:int32 f:4:float s:5:bytes ints:6:int32* floats:7:float* b:10:bool
        bools:11:bool* block:12:int32 l:13:int64 longs:15:int64* doubles:16:double* var:17:string
        vars:18:string* double:19:double scalar:20:Scalar scalars:21:Scalar*""",
}

# fmt: off
DTYPES: Mapping[int, str] = {
    0: "bool", 1: "int16", 2: "int32", 3: "int64", 4: "float16", 5: "float32", 6: "float64",
    20: "uint8", 21: "int8", 22: "bfloat16", 23: "complex64", 24: "complex128", 32: "float8",
    33: "float8", 36: "uint16", 37: "uint32", 38: "uint64",
}
# fmt: on


@functools.cache
def _pool() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(name="paddle.proto")
    kinds = descriptor_pb2.FieldDescriptorProto
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for entry in fields.split():
            field_name, number, kind = entry.rstrip("*").split(":")
            field = message.field.add(name=field_name, number=int(number))
            field.label = kinds.LABEL_REPEATED if entry.endswith("*") else kinds.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def decode_message(name: str, content: bytes) -> Message:
    """Decode the message `name`. Raises ValueError if the bytes are not one."""
    message = message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))
    try:
        return message.FromString(content)
    except DecodeError as error:
        raise ValueError("it is not a whole protobuf message") from error
