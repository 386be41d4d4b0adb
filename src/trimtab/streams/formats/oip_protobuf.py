"""ModelInferRequest and ModelInferResponse, parsed as one message type: their first five fields are compatible."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from trimtab.streams.formats.binary_tensors import DATATYPES, decode_raw_contents
from trimtab.streams.formats.format import Headers, Unreadable
from trimtab.streams.formats.payload import VALUE_SCHEMA_HEADER
from trimtab.streams.formats.registry import read_message_indices, split_frame
from trimtab.streams.formats.tensors import Tensors, split_tensor_rows

# Each message's fields as "type name", in the order of their field numbers. "*" marks a repeated field.
_MESSAGE_FIELDS = frozendict(
    Inference="string model_name, string model_version, string id, *Entry parameters, *Tensor tensors, "
    "*bytes raw_outputs, *bytes raw_inputs",
    Tensor="string name, string datatype, *int64 shape, *Entry parameters, Contents contents",
    Contents="*bool bools, *int32 ints, *int64 longs, *uint32 uints, *uint64 ulongs, *float floats, "
    "*double doubles, *bytes texts",
    Entry="string key, Parameter value",
    Parameter="bool bool, int64 long, string text, double double, uint64 ulong",
)


def _build_message_class() -> Any:
    file_descriptor = descriptor_pb2.FileDescriptorProto(name="inference.proto")
    field_descriptor = descriptor_pb2.FieldDescriptorProto
    for message_name, declarations in _MESSAGE_FIELDS.items():
        message = file_descriptor.message_type.add(name=message_name)
        for field_number, declaration in enumerate(declarations.split(","), 1):
            declared_type, field_name = declaration.split()
            label = field_descriptor.LABEL_REPEATED if declared_type[0] == "*" else field_descriptor.LABEL_OPTIONAL
            type_name = declared_type.lstrip("*")
            is_message = type_name in _MESSAGE_FIELDS
            type_option = {"type_name": f".{type_name}"} if is_message else {"type": f"TYPE_{type_name.upper()}"}
            message.field.add(name=field_name, number=field_number, label=label, **type_option)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file_descriptor)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Inference"))


_InferenceMessage = _build_message_class()


def _deserialize_message(value: bytes, headers: Headers) -> Any:
    """A schema registry's frame is removed with no lookup, because the protocol defines the schema."""
    if frame := split_frame(value, headers.get(VALUE_SCHEMA_HEADER)):
        _, payload = frame
        read_message_indices(payload)
        value = payload.read()
    return _InferenceMessage.FromString(value)


def is_inference_message(value: bytes, headers: Headers) -> bool:
    try:
        return any(tensor.datatype in DATATYPES for tensor in _deserialize_message(value, headers).tensors)
    except DecodeError, Unreadable:
        return False


def parse_inference_message(value: bytes, headers: Headers) -> tuple[dict[str, Any], Tensors]:
    """Return the message's model name, model version, id and parameters as a body, and its tensors."""
    try:
        message = _deserialize_message(value, headers)
    except DecodeError:
        raise Unreadable("it is neither JSON nor a protobuf inference message", "invalid_protobuf") from None
    # Repeated fields are sliced, which is several times faster than iterating over them.
    body = {
        "model_name": message.model_name or None,
        "model_version": message.model_version or None,
        "id": message.id or None,
        "parameters": {entry.key: item for entry in message.parameters[:] for _, item in entry.value.ListFields()},
    }
    # In a request, the field number of `raw_outputs` holds the requested outputs, so it is only the second choice.
    raw_contents = message.raw_inputs[:] or message.raw_outputs[:]
    tensors = {}
    for index, tensor in enumerate(message.tensors[:]):
        if tensor.HasField("contents") and (typed_contents := tensor.contents.ListFields()):
            data = typed_contents[0][1][:]
            if tensor.datatype == "BYTES":
                data = [element.decode(errors="replace") for element in data]
        else:
            data = decode_raw_contents(raw_contents[index], tensor.datatype) if index < len(raw_contents) else []
        tensors[tensor.name] = split_tensor_rows(data, tensor.shape[:])
    return body, tensors
