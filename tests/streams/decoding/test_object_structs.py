"""Generated structs give the same result as dicts, whatever records share their batch."""

import json
import random

import numpy as np
import pytest
from msgspec.structs import asdict
from support.decoding import build_records, get_column_values

from trimtab.columnar.column import Column
from trimtab.columnar.table import Table
from trimtab.config import ModelConfig, convert_config
from trimtab.protocol.blocks import Predictions
from trimtab.protocol.sparse_features import expand_features
from trimtab.streams.decoding import documents
from trimtab.streams.decoding.decoders import ModelDecoder
from trimtab.streams.decoding.documents import MAX_RECORD_BYTES, parse_documents
from trimtab.streams.decoding.object_structs import MIN_BATCH_RECORD_COUNT, ObjectStruct, StructPlan

RECORD_COUNT = 2 * MIN_BATCH_RECORD_COUNT
FEATURE_NAMES = ["km", "seats", "zone", "is_peak", "email", "é ü", "", "a", "b", "c"]
UNUSUAL_VALUES = [
    *[None, float("nan"), float("inf"), True, False, 0, 1, 2**53 + 1, 2**64, -(10**400), 1e300],
    *["1.5", "007", "1.10", "", "text", "line\nbreak", "\ud800", '{"km": 1}', [], [0.5], [0.25, 0.75], {}],
    {"km": 1, "email": "private"},
]
# By name: the mapping, and the function from an id, a prediction and the features to a body.
LAYOUTS = {
    "default": ({}, lambda id_, value, features: {"id": id_, "prediction": value, "features": features}),
    "flat": ({"features": "*"}, lambda id_, value, features: {"id": id_, "prediction": value} | features),
    "listed": ({"features": [f'["{name}"]' for name in FEATURE_NAMES]}, None),
    "nested": (
        {"id": "meta.id", "features": "in.values", "prediction": "out.y", "context": "out", "model": "meta.model"},
        lambda id_, value, features: {
            "meta": {"id": id_, "model": "eta" if id_ % 5 else "fare"},
            "in": {"values": features},
            "out": {"y": value, "z": 0},
        },
    ),
    "with labels": (
        {"features": "features | *", "label": "truth"},
        lambda id_, value, features: {"id": id_, "prediction" if id_ % 9 else "truth": value, "features": features},
    ),
}


def generate_bodies(rng, layout, record_count=RECORD_COUNT):
    build_body = LAYOUTS[layout][1] or LAYOUTS["flat"][1]
    bodies = []
    for index in range(record_count):
        values = [rng.random(), rng.randrange(4), rng.choice("xyz"), index % 2 == 0]
        features = dict.fromkeys(FEATURE_NAMES, rng.random()) | dict(zip(FEATURE_NAMES, values, strict=False))
        bodies.append(build_body(index, rng.random(), features))
    return bodies


def list_objects(value):
    return [value, *[nested for item in value.values() for nested in list_objects(item)]] if type(value) is dict else []


def mutate_body(rng, body):
    """Return the bytes of `body` after one random change."""
    target, value = rng.choice(list_objects(body)), rng.choice(UNUSUAL_VALUES)
    key, text = rng.choice(list(target)), json.dumps(body)
    match rng.choice(["value", "value", "value", "extra", "many extra", "missing", "order", "duplicate", "bytes"]):
        case "value":
            target[key] = value
        case "extra":
            target[rng.choice(["new", "Email", "timestamp", "attributions", "uncertainty", 'a"b'])] = value
        case "many extra":
            target |= {f"new{index}": index for index in range(200)}
        case "missing":
            del target[key]
        case "order":
            target |= {name: target.pop(name) for name in rng.sample(list(target), len(target))}
        case "duplicate":
            pair_prefix = f"{json.dumps(key)}: "
            return text.replace(pair_prefix, f"{pair_prefix}{json.dumps(value)}, {pair_prefix}").encode()
        case "bytes":
            texts = [f"{text}\n{text}", text + text, json.dumps(body, indent=1), text[:20], text[20:], f"[{text}]"]
            texts += ["", "null", text.replace("km", "\\u006bm"), text + " " * MAX_RECORD_BYTES]
            return rng.choice([None, text.encode().replace(b"km", b"\xff"), *map(str.encode, texts)])
    return json.dumps(body).encode()


def to_builtins(value):
    """Return a table as plain data, in which neither the order of columns nor their sparse form matters."""
    if isinstance(value, Column):
        return get_column_values(value), np.nan_to_num(value.numbers, nan=-1e31).tolist()
    if isinstance(value, Table):
        value = asdict(expand_features(value) if isinstance(value, Predictions) else value)
    if isinstance(value, dict):
        return {name: to_builtins(item) for name, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def decode_values(values, mapping, has_struct_plan):
    """Return the tables, the skipped records, and the number of bodies that were structs."""
    model = convert_config({"predictions": {"topic": "t"} | mapping, "exclude_features": ["email"]}, ModelConfig)
    decoder = ModelDecoder("eta", model.build_bindings(), model.build_naming([]))
    struct_plan = StructPlan(decoder.bindings) if has_struct_plan else None
    batch, unparsed_records = parse_documents("t", build_records(*values), "json", None, struct_plan)
    result = decoder.decode_documents(batch, unparsed_records)
    skipped_records = [(record.offset, cause, cause and cause.kind) for record, cause in result.skipped_records]
    struct_count = sum(isinstance(body, ObjectStruct) for body in batch.bodies)
    return to_builtins(result.block.get_tables()), skipped_records, struct_count


@pytest.fixture
def decode_with_both_paths(monkeypatch):
    """A function that asserts that the two paths agree, and returns the result of the fast one."""

    def decode_and_compare(values, mapping):
        tables, skipped_records, struct_count = decode_values(values, mapping, has_struct_plan=True)
        with monkeypatch.context() as patch:
            patch.setattr(documents, "_parse_json_objects", lambda *_: ([None] * len(values), range(len(values))))
            patch.setattr("trimtab.protocol.events._build_numeric_columns", lambda *_: {})
            assert (tables, skipped_records, 0) == decode_values(values, mapping, has_struct_plan=False)
        return tables, skipped_records, struct_count

    return decode_and_compare


@pytest.mark.parametrize("layout", LAYOUTS)
def test_structs_give_the_same_result_as_dicts(layout, decode_with_both_paths):
    fast_batch_count = 0
    for seed in range(60):
        rng = random.Random(seed)
        values = generate_bodies(rng, layout)
        for index in rng.sample(range(RECORD_COUNT), rng.choice([1, 3, 12])):
            values[index] = mutate_body(rng, values[index])
        tables, _, struct_count = decode_with_both_paths(values, LAYOUTS[layout][0])
        assert "email" not in tables["predictions"]["features"]
        fast_batch_count += struct_count > 0.75 * RECORD_COUNT
    assert fast_batch_count >= 50


@pytest.mark.parametrize("index", [0, 1, RECORD_COUNT - 1])
@pytest.mark.parametrize("value", [None, b"{", {"id": "x", "prediction": 1.5, "features": {"other": 1}}])
def test_record_that_does_not_fit_leaves_the_others_on_the_fast_path(index, value, decode_with_both_paths):
    values = generate_bodies(random.Random(0), "default")
    values[index] = value
    assert decode_with_both_paths(values, {})[2] == RECORD_COUNT - 1


def test_halves_of_a_document_and_two_documents_in_one_record_are_dead_letters(decode_with_both_paths):
    values = [json.dumps(body).encode() for body in generate_bodies(random.Random(0), "default")]
    values[1:4] = values[1][:7], values[1][7:], values[2] + b"\n" + values[3]
    _, skipped_records, _ = decode_with_both_paths(values, {})
    assert [offset for offset, _, _ in skipped_records] == [1, 2, 3]


def test_attribution_list_follows_its_own_records_feature_order(decode_with_both_paths):
    values = [{"id": 1, "prediction": 1.5, "features": {"a": 0, "b": 0}, "attributions": [1, 2]}] * RECORD_COUNT
    values[1] = values[1] | {"features": {"b": 0, "a": 0}}
    tables, _, _ = decode_with_both_paths(values, {})
    assert tables["predictions"]["attributions"]["a"][0][:3] == [1, 2, 1]


@pytest.mark.parametrize("features", [{'a"b': 1, "c\\d": 2}, {"only": 1}, {}, {"rider": {"age": 3}, "km": 1}, [1, 2]])
def test_unusual_features_in_every_record(features, decode_with_both_paths):
    values = [{"id": index, "prediction": 1.5, "features": features} for index in range(RECORD_COUNT)]
    tables, skipped_records, _ = decode_with_both_paths(values, {})
    assert (len(tables["predictions"]["features"]), skipped_records) == (len(features), [])
