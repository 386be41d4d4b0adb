"""Deserializers for Avro, Protobuf and JSON Schema. Each returns JSON-like data."""

import json
from base64 import b64decode
from collections.abc import Callable
from functools import lru_cache
from io import BytesIO
from typing import Any

# Registers the well-known .proto files, which a registry does not list among a schema's references.
import confluent_kafka.schema_registry.common.protobuf  # noqa: F401
import fastavro
import msgspec
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from trimtab.streams.formats.connect import Converter, decode_decimal
from trimtab.streams.formats.payload import parse_json
from trimtab.streams.formats.registry import Deserializer, read_message_indices

# An Avro decimal is read as a number, as in Connect and Protobuf. As text, 1.10 and 1.1 would be different classes.
_DECIMAL_LOGICAL_TYPE = "trimtab-decimal"
fastavro.read.LOGICAL_READERS.update(
    dict.fromkeys(
        (f"bytes-{_DECIMAL_LOGICAL_TYPE}", f"fixed-{_DECIMAL_LOGICAL_TYPE}"),
        lambda data, writer_schema, _: decode_decimal(data, (writer_schema or {}).get("scale", 0)),
    )
)


def _load_avro_schema(schema_text: str) -> Any:
    def replace_decimal(node: dict[str, Any]) -> dict[str, Any]:
        return node | {"logicalType": _DECIMAL_LOGICAL_TYPE} if node.get("logicalType") == "decimal" else node

    return json.loads(schema_text, object_hook=replace_decimal)


def _build_avro_deserializer(schema_text: str, references: dict[str, str]) -> Deserializer:
    named_schemas: dict[str, Any] = {}
    for reference_text in references.values():
        fastavro.parse_schema(_load_avro_schema(reference_text), named_schemas)
    schema = _load_avro_schema(schema_text)
    # fastavro keeps the referenced types only for a record, and not for a top-level union. A record with one field has
    # the same encoding as that field.
    if is_wrapped := type(schema) is not dict or schema.get("type") != "record":
        schema = {"type": "record", "name": "_TrimtabRoot", "fields": [{"name": "value", "type": schema}]}
    schema = fastavro.parse_schema(schema, named_schemas)

    def deserialize_datum(payload: BytesIO) -> Any:
        # Timestamps and UUIDs become strings, which are then parsed like those in JSON.
        datum = msgspec.to_builtins(fastavro.schemaless_reader(payload, schema, None))
        return datum["value"] if is_wrapped else datum

    return deserialize_datum


def _build_json_deserializer(schema_text: str, references: dict[str, str]) -> Deserializer:
    return lambda payload: parse_json(payload.read())


def _build_protobuf_deserializer(schema_text: str, references: dict[str, str]) -> Deserializer:
    """`schema_text` and the values of `references` are FileDescriptorProto messages in base64."""
    pool = descriptor_pool.DescriptorPool()
    encoded_files = references | {"": schema_text}
    added_names = set()

    def add_file(name: str) -> Any:
        """Add a file to `pool` after its dependencies, and return its descriptor."""
        if name in encoded_files:
            serialized_file = b64decode(encoded_files[name])
        else:
            serialized_file = descriptor_pool.Default().FindFileByName(name).serialized_pb
        file_descriptor = descriptor_pb2.FileDescriptorProto.FromString(serialized_file)
        file_descriptor.name = name or "(the registered schema)"
        added_names.add(name)
        for dependency_name in file_descriptor.dependency:
            if dependency_name not in added_names:
                add_file(dependency_name)
        pool.Add(file_descriptor)
        return file_descriptor

    root_file = add_file("")

    @lru_cache(maxsize=256)
    def get_message_class(message_indices: tuple[int, ...]) -> Any:
        """`message_indices` has the message's index at each level of nesting in the file."""
        names = [root_file.package] if root_file.package else []
        message_types = root_file.message_type
        for index in message_indices:
            names.append(message_types[index].name)
            message_types = message_types[index].nested_type
        return message_factory.GetMessageClass(pool.FindMessageTypeByName(".".join(names)))

    def deserialize_message(payload: BytesIO) -> Any:
        message_class = get_message_class(read_message_indices(payload))
        return _convert_message(message_class.FromString(payload.read()))

    return deserialize_message


def _convert_message(message: Any) -> Any:
    return _get_message_converter(message.DESCRIPTOR)(message)


@lru_cache(maxsize=4_096)
def _get_message_converter(descriptor: Any) -> Converter:
    """Return a function from a message to JSON-like data. It is many times faster than `MessageToDict`."""
    if descriptor.full_name == "confluent.type.Decimal":
        return lambda message: decode_decimal(message.value, message.scale)
    if descriptor.full_name == "google.protobuf.Timestamp":
        return lambda message: message.seconds + message.nanos / 1e9
    if descriptor.full_name.startswith("google.protobuf."):
        return json_format.MessageToDict  # type: ignore[no-any-return]
    # For a field without presence tracking, the default is a real value, which proto3 does not serialize.
    fields = [(field.name, field.has_presence, _build_field_converter(field)) for field in descriptor.fields]
    return lambda message: {
        name: convert(getattr(message, name)) if convert else getattr(message, name)
        for name, has_presence, convert in fields
        if not has_presence or message.HasField(name)
    }


def _build_field_converter(field: Any) -> Converter | None:
    """Return None if the field's values need no conversion."""
    is_map = field.message_type is not None and field.message_type.GetOptions().map_entry
    value_field = field.message_type.fields_by_name["value"] if is_map else field
    convert: Converter | None = None
    if value_field.message_type is not None:
        convert = _convert_message
    elif value_field.enum_type is not None:
        enum_names = {value.number: value.name for value in value_field.enum_type.values}
        convert = lambda number: enum_names.get(number, number)  # noqa: E731
    elif value_field.type == value_field.TYPE_BYTES:
        convert = msgspec.to_builtins
    if is_map:  # Sorted, because a map's iteration order differs between processes.
        return lambda items: {str(key): convert(items[key]) if convert else items[key] for key in sorted(items)}
    if field.is_repeated:
        return lambda items: list(map(convert, items) if convert else items) or None
    return convert


# By the registry's schema type. Each takes the schema, and the referenced schemas by name in dependency order.
DESERIALIZER_FACTORIES: frozendict[str, Callable[[str, dict[str, str]], Deserializer]] = frozendict(
    AVRO=_build_avro_deserializer,
    PROTOBUF=_build_protobuf_deserializer,
    JSON=_build_json_deserializer,
)
