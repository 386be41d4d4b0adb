"""Records in the schema registry's wire format, and failures of the registry."""

import json
from base64 import b64encode
from decimal import Decimal
from io import BytesIO

import fastavro
import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from producers.framed import (
    AVRO_DECIMAL_TYPE,
    SERIALIZER_FACTORIES,
    SERIALIZER_OPTIONS,
    bind_serializer,
    build_avro_record_schema,
)
from producers.messages import Message
from support.decoding import build_records, decode_records

from trimtab.broker.schema_registry import RegistryConfig, SchemaRegistry
from trimtab.errors import RegistryError


def test_debezium_reads_avro_with_a_framed_key(registry):
    client = SchemaRegistryClient({"url": registry.url})

    def serialize_avro(schema, datum):
        serializer = AvroSerializer(client, json.dumps(schema), conf=SERIALIZER_OPTIONS)
        value, _ = bind_serializer(serializer, schema["name"])(datum)
        return value

    row_schema = build_avro_record_schema("Row", label=AVRO_DECIMAL_TYPE)
    source_schema = build_avro_record_schema("Source", ts_ms="long")
    value_schema = build_avro_record_schema("Envelope", op="string", after=["null", row_schema], source=source_schema)
    value = serialize_avro(value_schema, {"op": "c", "after": {"label": Decimal("1.25")}, "source": {"ts_ms": 5}})
    key = serialize_avro(build_avro_record_schema("Key", trip="long"), {"trip": 8})
    records = build_records(Message("t", 0, value, key))
    model_table = {"labels": {"topic": "t", "format": "debezium", "id": "@key.trip"}}
    assert decode_records(records, model_table, registry.url).get_labels_by_id() == {"8": 1.25}
    assert decode_records(records, model_table).dead_letter_causes == [
        "it is framed for a schema registry, and registry.url is not set"
    ]


def test_unknown_schemas_have_one_cause_kind_even_when_cached(registry):
    records = build_records(b"\0\0\0\0\x08{}", b"\0\0\0\0\x09{}", b"\0\0\0\0\x09{}")
    causes = decode_records(records, registry_url=registry.url).dead_letter_causes
    assert causes == [f"the registry has no schema {schema_id}" for schema_id in (8, 9, 9)]
    assert {cause.kind for cause in causes} == {"unknown_schema"}


def test_missing_credentials_and_wrong_url_raise_registry_error(registry, monkeypatch):
    """RegistryError is retried, so neither mistake turns records into dead letters."""
    serialize_prediction, _ = SERIALIZER_FACTORIES["json-schema"](registry.url)
    serialize_prediction("a", 0, {}, 1)  # Registers schema 1.
    registry.expected_authorization = "Basic " + b64encode(b"reader:s3cret").decode()
    wrong_url = f"{registry.url}/elsewhere"
    for url in (registry.url, wrong_url):
        with pytest.raises(RegistryError, match="cannot use the schema registry"):
            SchemaRegistry(RegistryConfig(url=url)).get_deserializer(1)

    monkeypatch.setenv("PASSWORD", "s3cret")
    credentials = {"username": "reader", "password_env": "PASSWORD"}
    format_name, _ = SchemaRegistry(RegistryConfig(url=registry.url, **credentials)).get_deserializer(1)
    assert format_name == "json-schema"
    with pytest.raises(RegistryError):
        SchemaRegistry(RegistryConfig(url=wrong_url, **credentials)).get_deserializer(1)


LABEL_TABLE = {"labels": {"topic": "t", "format": "avro"}}


def register_avro_schema(registry, subject, schema, **reference_subjects):
    """Return the schema's id. Each keyword is a referenced type's name, with its subject and version."""
    references = [SchemaReference(name, *location) for name, location in reference_subjects.items()]
    client = SchemaRegistryClient({"url": registry.url})
    return client.register_schema(subject, Schema(json.dumps(schema), "AVRO", references))


def frame_avro(schema_id, inline_schema, datum):
    payload = BytesIO()
    fastavro.schemaless_writer(payload, inline_schema, datum)
    return b"\0" + schema_id.to_bytes(4) + payload.getvalue()


def test_a_top_level_union_of_references_is_decoded(registry):
    ended = build_avro_record_schema("trips.Ended", id="string", label="double")
    corrected = build_avro_record_schema("trips.Corrected", reason="string", label="long", id="string")
    references = [
        SchemaReference(schema["name"], schema["name"], register_avro_schema(registry, schema["name"], schema))
        for schema in (ended, corrected)
    ]
    union = Schema(json.dumps(["trips.Ended", "trips.Corrected"]), "AVRO", references)
    serializer = AvroSerializer(SchemaRegistryClient({"url": registry.url}), union, conf=SERIALIZER_OPTIONS)
    data = [{"id": "a", "label": 1.5}, ("trips.Corrected", {"reason": "late", "label": 2, "id": "b"})]
    records = build_records(*[bind_serializer(serializer, "t")(datum)[0] for datum in data])
    result = decode_records(records, LABEL_TABLE, registry.url)
    assert (result.dead_letter_causes, result.get_labels_by_id()) == ([], {"a": 1.5, "b": 2})


def test_an_id_and_its_references_are_resolved_in_the_context_of_the_topics_subject(registry):
    """The default context has other schemas with the same ids, and with the same referenced subject."""
    register_avro_schema(registry, "outcome", build_avro_record_schema("Outcome", value="long"))
    register_avro_schema(registry, "other-value", build_avro_record_schema("Other", id="long"))
    outcome = build_avro_record_schema("Outcome", value="double")
    version = register_avro_schema(registry, ":.prod:outcome", outcome)
    schema = build_avro_record_schema("Ended", id="string", outcome="Outcome")
    schema_id = register_avro_schema(registry, ":.prod:t-value", schema, Outcome=("outcome", version))
    inline_schema = build_avro_record_schema("Ended", id="string", outcome=outcome)
    records = build_records(frame_avro(schema_id, inline_schema, {"id": "a", "outcome": {"value": 1.5}}))
    model_table = {"labels": LABEL_TABLE["labels"] | {"label": "outcome.value"}}
    assert decode_records(records, model_table, registry.url).get_labels_by_id() == {"a": 1.5}


@pytest.mark.parametrize("error_code", [40403, 40401, 40301])
def test_a_schema_is_found_without_the_topics_subject(registry, error_code):
    schema = build_avro_record_schema("Ended", id="string", label="double")
    records = build_records(
        frame_avro(register_avro_schema(registry, "Ended", schema), schema, {"id": "a", "label": 1})
    )
    registry.error_codes["subject=t-value"] = error_code
    assert decode_records(records, LABEL_TABLE, registry.url).get_labels_by_id() == {"a": 1}


def test_a_permanent_error_of_one_schema_costs_only_its_records(registry):
    schema = build_avro_record_schema("Ended", id="string", label="double")
    valid_id = register_avro_schema(registry, "t-value", schema)
    dangling_id = register_avro_schema(registry, "t-value", ["Deleted"], Deleted=("deleted", 1))
    registry.error_codes["ids/9"] = 42201
    schema_ids = (dangling_id, 9, 2**31, valid_id)
    records = build_records(*[frame_avro(schema_id, schema, {"id": "a", "label": 1}) for schema_id in schema_ids])
    result = decode_records(records, LABEL_TABLE, registry.url)
    assert result.get_labels_by_id() == {"a": 1}
    assert result.dead_letter_causes == [
        f"its schema, {dangling_id}, cannot be used: the registry answered with the error code 40401",
        "the registry has no schema 9",
        f"the registry has no schema {2**31}",
    ]


@pytest.mark.parametrize("error_code", [40101, 40301, 42901, 50001])
@pytest.mark.parametrize("pattern", ["ids/", "subjects/"])
def test_an_error_that_may_end_makes_no_dead_letter(registry, pattern, error_code):
    version = register_avro_schema(registry, "empty", build_avro_record_schema("Empty"))
    schema_id = register_avro_schema(registry, "t-value", ["Empty"], Empty=("empty", version))
    registry.error_codes[pattern] = error_code
    with pytest.raises(RegistryError, match=str(error_code)):
        decode_records(build_records(frame_avro(schema_id, "int", 0)), LABEL_TABLE, registry.url)
