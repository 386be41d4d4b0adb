"""Decoding throughput, from fetched records to blocks, of each format and of plain JSON in the default shape."""

import gc
import json
import time

from producers.messages import FORMATS_REQUIRING_JAVA, MESSAGE_BUILDERS, Message, build_messages, generate_rows
from producers.registry import start_schema_registry
from support.brokers import has_java
from support.deployment import build_events

from benchmarks.common import generate_workload, print_header, print_row
from trimtab.broker.schema_registry import RegistryConfig, SchemaRegistry
from trimtab.config import ModelConfig, convert_config
from trimtab.protocol.blocks import encode_block
from trimtab.streams.decoding.decoders import ModelDecoder, StreamDecoder

ROW_COUNT = 2_000
RUN_COUNT = 7
FETCH_RECORD_COUNT = 2_000


def group_by_topic(records, topics):
    groups = {topic: [record for record in records if record.topic == topic] for topic in topics}
    return {topic: topic_records for topic, topic_records in groups.items() if topic_records}


def build_timer(records, config_table, registry_url=None):
    """Return a function that decodes `records` and returns its CPU-seconds. `config_table` is a model's TOML table."""
    config = convert_config(config_table, ModelConfig)
    registry = SchemaRegistry(RegistryConfig(url=registry_url)) if registry_url else None
    model_decoder = ModelDecoder("eta", config.build_bindings(), config.build_naming([]))
    fetches = [
        group_by_topic(records[start : start + FETCH_RECORD_COUNT], model_decoder.topics)
        for start in range(0, len(records), FETCH_RECORD_COUNT)
    ]

    def measure_cpu_seconds():
        decoder = StreamDecoder([model_decoder], registry)
        initial_cpu_seconds = time.process_time()
        for fetch in fetches:
            for topic, topic_records in fetch.items():
                dead_letters = decoder.add_records(topic, topic_records)
                assert not dead_letters
            assert [message for block in decoder.release_blocks(set()) for message in encode_block(block)]
        return time.process_time() - initial_cpu_seconds

    return measure_cpu_seconds


def measure_rates(timers):
    """Return the rows per CPU-second of each timer's fastest run. Runs are interleaved, since the load may vary."""
    gc.freeze()  # A worker configures the garbage collector in the same way.
    gc.set_threshold(50_000, 20, 100)
    runs = [{name: timer() for name, timer in timers.items()} for _ in range(RUN_COUNT)]
    return {name: ROW_COUNT / min(run[name] for run in runs) for name in timers}


def nest_prediction(event):
    metadata = {"request": event["id"], "at": event["timestamp"]}
    return {"meta": metadata, "in": event["features"], "out": {"y": event["prediction"]}}


def nest_label(event):
    return {"meta": {"request": event["id"], "at": event["timestamp"]}, "trip": {"minutes": event["label"]}}


def flatten_prediction(event):
    return {key: event[key] for key in ("id", "timestamp", "prediction")} | event["features"]


def generate_json_shapes(feature_count):
    """Yield the name, the records and the model's TOML table for each JSON shape of the same events."""
    events = build_events(generate_workload(ROW_COUNT, feature_count), label_delay_seconds=0.1)

    def encode_records(convert_prediction, convert_label):
        converters = {"predictions": convert_prediction, "labels": convert_label}
        return [
            Message(role, 0, json.dumps(converters[role](event)).encode(), offset=offset)
            for offset, (role, event) in enumerate(events)
        ]

    def build_config_table(prediction_paths, label_paths):
        return {"predictions": {"topic": "predictions"} | prediction_paths, "labels": {"topic": "labels"} | label_paths}

    yield "default", encode_records(dict, dict), build_config_table({}, {})
    metadata_paths = {"id": "meta.request", "timestamp": "meta.at"}
    nested_table = build_config_table(
        metadata_paths | {"features": "in", "prediction": "out.y"}, metadata_paths | {"label": "trip.minutes"}
    )
    yield "nested", encode_records(nest_prediction, nest_label), nested_table
    flat_records = encode_records(flatten_prediction, dict)
    yield "flat", flat_records, build_config_table({"features": "*"}, {})
    _, first_prediction = events[0]
    yield "listed", flat_records, build_config_table({"features": list(first_prediction["features"])}, {})


def main():
    print_header("JSON", "Features", "Labeled predictions per CPU-second", "Time / default shape")
    for feature_count in (12, 200):
        shapes = generate_json_shapes(feature_count)
        rates = measure_rates({name: build_timer(records, config_table) for name, records, config_table in shapes})
        for shape_name, rate in rates.items():
            print_row(shape_name, feature_count, f"{rate:,.0f}", f"{rates['default'] / rate:.2f}")
    print()
    print_header("Format", "Labeled predictions per CPU-second", "Time / plain JSON")
    with start_schema_registry() as registry:
        frame = generate_rows(ROW_COUNT, max_rows_per_request=1)
        timers = {
            format_name: build_timer(*build_messages(format_name, frame, registry.url), registry.url)
            for format_name in MESSAGE_BUILDERS
            if format_name != "nested" and (has_java() or format_name not in FORMATS_REQUIRING_JAVA)
        }
        rates = measure_rates(timers)
    for format_name, rate in rates.items():
        print_row(format_name, f"{rate:,.0f}", f"{rates['plain'] / rate:.1f}")
