"""Values in the schema registry's wire format, from Confluent's serializers."""

import json
from datetime import UTC, datetime
from decimal import Decimal

from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    header_schema_id_serializer,
    topic_subject_name_strategy,
)
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format, timestamp_pb2

SERIALIZER_OPTIONS = {"subject.name.strategy": topic_subject_name_strategy}
AVRO_TIMESTAMP_TYPE = {"type": "long", "logicalType": "timestamp-millis"}
AVRO_DECIMAL_TYPE = {"type": "bytes", "logicalType": "decimal", "precision": 12, "scale": 4}
PROTO_FILES = (
    """name: "inputs.proto" package: "trips" syntax: "proto3"
    enum_type { name: "Zone" value { name: "north" number: 0 } value { name: "south" number: 1 }
                value { name: "east" number: 2 } }
    message_type { name: "Inputs"
      field { name: "load" number: 1 type: TYPE_DOUBLE } field { name: "size" number: 2 type: TYPE_DOUBLE }
      field { name: "idle" number: 3 type: TYPE_DOUBLE } field { name: "zone" number: 4 type_name: ".trips.Zone" } }""",
    """name: "events.proto" package: "trips" syntax: "proto3"
    dependency: "inputs.proto" dependency: "google/protobuf/timestamp.proto"
    message_type { name: "Scored"
      field { name: "request_id" number: 1 type: TYPE_STRING }
      field { name: "at" number: 2 type_name: ".google.protobuf.Timestamp" }
      field { name: "inputs" number: 3 type_name: ".trips.Inputs" }
      field { name: "estimate" number: 4 type: TYPE_DOUBLE } }
    message_type { name: "Trip" nested_type { name: "Ended"
      field { name: "request_id" number: 1 type: TYPE_STRING } field { name: "at_ms" number: 2 type: TYPE_INT64 }
      field { name: "actual" number: 3 type: TYPE_DOUBLE } } }""",
)


def build_avro_record_schema(name, **field_types):
    fields = [{"name": field_name, "type": field_type} for field_name, field_type in field_types.items()]
    return {"type": "record", "name": name, "fields": fields}


def bind_serializer(serializer, topic):
    """Return a function from a datum to the record value and the record headers."""

    def serialize_datum(datum):
        context = SerializationContext(topic, MessageField.VALUE, [])
        return serializer(datum, context), context.headers

    return serialize_datum


def build_avro_serializers(registry_url):
    """Predictions have a schema reference. Labels have a decimal, and their schema id is in a header."""
    client = SchemaRegistryClient({"url": registry_url})
    zone_type = {"type": "enum", "name": "Zone", "symbols": ["north", "south", "east"]}
    inputs_schema = build_avro_record_schema(
        "Inputs", load="double", size=["null", "double"], idle="double", zone=zone_type
    )
    inputs_version = client.register_schema("inputs", Schema(json.dumps(inputs_schema), "AVRO"))
    prediction_schema = build_avro_record_schema(
        "Scored", request_id="string", at=AVRO_TIMESTAMP_TYPE, inputs="Inputs", estimate="double"
    )
    label_schema = build_avro_record_schema(
        "Ended", request_id="string", at=AVRO_TIMESTAMP_TYPE, actual=AVRO_DECIMAL_TYPE
    )
    references = [SchemaReference("Inputs", "inputs", inputs_version)]
    prediction_serializer = AvroSerializer(
        client, Schema(json.dumps(prediction_schema), "AVRO", references), conf=SERIALIZER_OPTIONS
    )
    header_options = SERIALIZER_OPTIONS | {"schema.id.serializer": header_schema_id_serializer}
    label_serializer = AvroSerializer(client, json.dumps(label_schema), conf=header_options)

    def serialize_prediction(request_id, timestamp_ms, features, prediction):
        timestamp = datetime.fromtimestamp(timestamp_ms / 1e3, UTC)
        datum = {"request_id": request_id, "at": timestamp, "inputs": features, "estimate": prediction}
        return bind_serializer(prediction_serializer, "avro-p")(datum)

    def serialize_label(request_id, timestamp_ms, label):
        datum = {"request_id": request_id, "at": timestamp_ms, "actual": Decimal(str(label))}
        return bind_serializer(label_serializer, "avro-l")(datum)

    return serialize_prediction, serialize_label


def build_protobuf_serializers(registry_url):
    """Predictions have a schema reference and a well-known type. Labels are a nested message type."""
    client, pool = SchemaRegistryClient({"url": registry_url}), descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    for file_text in PROTO_FILES:
        pool.Add(text_format.Parse(file_text, descriptor_pb2.FileDescriptorProto()))
    prediction_class = message_factory.GetMessageClass(pool.FindMessageTypeByName("trips.Scored"))
    label_class = message_factory.GetMessageClass(pool.FindMessageTypeByName("trips.Trip.Ended"))
    prediction_serializer = ProtobufSerializer(prediction_class, client, SERIALIZER_OPTIONS)
    label_serializer = ProtobufSerializer(label_class, client, SERIALIZER_OPTIONS)

    def serialize_prediction(request_id, timestamp_ms, features, prediction):
        timestamp = {"seconds": timestamp_ms // 1_000, "nanos": timestamp_ms % 1_000 * 10**6}
        message = prediction_class(request_id=request_id, at=timestamp, inputs=features, estimate=prediction)
        return bind_serializer(prediction_serializer, "Scored")(message)

    def serialize_label(request_id, timestamp_ms, label):
        message = label_class(request_id=request_id, at_ms=timestamp_ms, actual=label)
        return bind_serializer(label_serializer, "Ended")(message)

    return serialize_prediction, serialize_label


def build_json_schema_serializers(registry_url):
    """Return the JSON Schema serializers. Predictions and labels share one schema."""
    client = SchemaRegistryClient({"url": registry_url})
    serializer = JSONSerializer('{"title": "Event", "type": "object"}', client, conf=SERIALIZER_OPTIONS)
    serialize_datum = bind_serializer(serializer, "json")

    def serialize_prediction(request_id, timestamp_ms, features, prediction):
        datum = {"request_id": request_id, "at": timestamp_ms, "inputs": features, "estimate": prediction}
        return serialize_datum(datum)

    def serialize_label(request_id, timestamp_ms, label):
        return serialize_datum({"request_id": request_id, "at": timestamp_ms, "actual": label})

    return serialize_prediction, serialize_label


# By format name. Each takes the registry URL, and returns `serialize_prediction` and `serialize_label`.
# Both of those return the record value and the record headers.
SERIALIZER_FACTORIES = frozendict(
    {
        "avro": build_avro_serializers,
        "protobuf": build_protobuf_serializers,
        "json-schema": build_json_schema_serializers,
    }
)
