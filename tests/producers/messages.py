"""The same rows in each format.

Each function in MESSAGE_BUILDERS takes the rows of `generate_rows` and a registry URL. It returns the messages, and the
model's table of trimtab.toml that maps them.
"""

import json
import subprocess
import sys
from base64 import b64decode
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np
from cloudevents.core.bindings import kafka as cloudevents_kafka
from cloudevents.core.v1.event import CloudEvent
from support import traffic
from support.brokers import KAFKA_VERSION, download_maven_jars

from producers.framed import SERIALIZER_FACTORIES

PRODUCERS_DIRECTORY = Path(__file__).parent
SERVER_PACKAGES_DIRECTORY = Path(sys.prefix, "producers")
FEATURE_NAMES = ["load", "size", "idle", "zone"]
LABEL_DELAY_MS = 5_010
JAVA_JARS = (f"org.apache.kafka:connect-json:{KAFKA_VERSION}", "io.debezium:debezium-core:3.7.1.Final")
FORMATS_REQUIRING_JAVA = ("connect", "debezium")


@dataclass
class Message:
    """A Kafka record. `timestamp` is in milliseconds since 1970."""

    topic: str
    timestamp: int
    value: bytes | None
    key: bytes | None = None
    headers: list = field(default_factory=list)
    partition: int = 0
    offset: int = 0


def generate_rows(row_count, start_timestamp=traffic.START_TIMESTAMP, max_rows_per_request=3):
    """Return a regression log in requests of 1 to `max_rows_per_request` rows. A request's rows share a timestamp."""
    rows = traffic.make_regression_log(row_count).round(4)
    request_sizes = np.arange(row_count) % max_rows_per_request + 1
    request_indices = np.repeat(np.arange(row_count), request_sizes)[:row_count]
    rows["request_id"] = [f"r{index}" for index in request_indices]
    rows["row_index"] = rows.groupby(request_indices).cumcount()
    rows["id"] = rows.request_id + ("#" + rows.row_index.astype(str)).where(rows.row_index > 0, "")
    return rows.assign(timestamp_ms=int(start_timestamp) * 1_000 + 100 * request_indices).drop(columns="timestamp")


def encode_json(body):
    return json.dumps(body).encode()


def build_headers(**values):
    return [(name, value.encode()) for name, value in values.items()]


def iter_rows(rows):
    """Yield each row's id, timestamp in milliseconds, features, prediction and label."""
    for row in rows.to_dict("records"):
        features = {name: row[name] for name in FEATURE_NAMES}
        yield row["id"], row["timestamp_ms"], features, row["prediction"], row["label"]


def group_into_batches(rows):
    """Return one batch for each request, in the form that servers.py reads."""
    return [
        {
            "id": request_id,
            "timestamp_ms": int(request_rows.timestamp_ms.iloc[0]),
            "features": request_rows[FEATURE_NAMES].to_dict("list"),
            "predictions": request_rows.prediction.tolist(),
            "labels": request_rows.label.tolist(),
        }
        for request_id, request_rows in rows.groupby("request_id", sort=False)
    ]


def serialize_with_server(server_name, rows):
    """Return a tuple for each request: its batch, followed by the results of the server's serializer."""
    batches = group_into_batches(rows)
    command = [sys.executable, PRODUCERS_DIRECTORY / "servers.py", SERVER_PACKAGES_DIRECTORY, server_name]
    output = subprocess.run(command, input=encode_json(batches), stdout=subprocess.PIPE, check=True).stdout
    return [
        (batch, *[b64decode(result) if isinstance(result, str) else result for result in results])
        for batch, results in zip(batches, json.loads(output), strict=True)
    ]


def add_row_labels(messages, rows, prediction_topic, format_name):
    """Return a builder's result for a model server: `messages`, and JSON labels with a request id and a row index."""
    label_messages = [
        Message(
            "outcomes",
            row.timestamp_ms + LABEL_DELAY_MS,
            encode_json({"request_id": row.request_id, "row": row.row_index, "actual": row.label}),
        )
        for row in rows.itertuples()
    ]
    return messages + label_messages, {
        "predictions": {"topic": prediction_topic, "format": format_name},
        "labels": {"topic": "outcomes", "id": "request_id", "row": "row", "label": "actual"},
    }


def build_plain_messages(rows, registry_url):
    messages = []
    for row_id, timestamp_ms, features, prediction, label in iter_rows(rows):
        label_ms = timestamp_ms + LABEL_DELAY_MS
        body = {"id": row_id, "timestamp": timestamp_ms, "features": features, "prediction": prediction}
        messages += [
            Message("scored", timestamp_ms, encode_json(body)),
            Message("outcomes", label_ms, encode_json({"id": row_id, "timestamp": label_ms, "label": label})),
        ]
    return messages, {"predictions": {"topic": "scored"}, "labels": {"topic": "outcomes"}}


def build_nested_messages(rows, registry_url):
    """The prediction topic also has another model's events, and a label's id is in the record key."""
    messages = []
    for row_id, timestamp_ms, features, prediction, label in iter_rows(rows):
        body = {
            "meta": {"requestId": row_id, "time": timestamp_ms, "model": "eta"},
            "input": features,
            "output": {"minutes": prediction},
        }
        label_value = encode_json({"trip": {"actual": label}})
        messages += [
            Message("scored", timestamp_ms, encode_json(body)),
            Message("outcomes", timestamp_ms + LABEL_DELAY_MS, label_value, key=row_id.encode()),
        ]
    messages += [
        Message("scored", message.timestamp, message.value.replace(b'"eta"', b'"fare"')) for message in messages[:200:2]
    ]
    paths = {"model": "meta.model", "id": "meta.requestId", "timestamp": "meta.time", "features": "input"}
    return messages, {
        "predictions": {"topic": "scored", "prediction": "output.minutes"} | paths,
        "labels": {"topic": "outcomes", "id": "@key", "label": "trip.actual"},
    }


def build_cloud_event(topic, timestamp_ms, attributes, data, is_structured):
    default_attributes = {
        "source": "/eta",
        "time": datetime.fromtimestamp(timestamp_ms / 1e3, UTC),
        "datacontenttype": "application/json",
    }
    serialize_event = cloudevents_kafka.to_structured_event if is_structured else cloudevents_kafka.to_binary_event
    record = serialize_event(CloudEvent(default_attributes | attributes, data))
    return Message(topic, timestamp_ms, record.value, headers=list(record.headers.items()))


def build_cloudevents_messages(rows, registry_url):
    """Both topics mix binary and structured mode."""
    messages = []
    for index, (row_id, timestamp_ms, features, prediction, label) in enumerate(iter_rows(rows)):
        data = {"features": features, "prediction": prediction}
        label_attributes = {"id": f"e{index}", "type": "trip.ended", "subject": row_id}
        messages += [
            build_cloud_event("scored", timestamp_ms, {"id": row_id, "type": "eta.scored"}, data, index % 2),
            build_cloud_event("outcomes", timestamp_ms + LABEL_DELAY_MS, label_attributes, {"label": label}, index % 3),
        ]
    return messages, {
        "predictions": {"topic": "scored", "format": "cloudevents"},
        "labels": {"topic": "outcomes", "format": "cloudevents", "id": "@header.ce_subject"},
    }


def build_kserve_messages(rows, registry_url):
    """KServe's logger is written in Go, so the CloudEvents SDK builds its events.

    Half of the bodies are V1, and the first 20 requests are also logged by a transformer.
    """
    messages = []
    transformer_bodies = {"request": {"instances": [[0]]}, "response": {"predictions": [-1]}}
    for index, (batch, request, response) in enumerate(serialize_with_server("kserve", rows)):
        if index % 2:
            feature_rows = zip(*batch["features"].values(), strict=True)
            instances = [dict(zip(FEATURE_NAMES, row, strict=True)) for row in feature_rows]
            bodies = {"request": {"instances": instances}, "response": {"predictions": batch["predictions"]}}
        else:
            bodies = {"request": json.loads(request), "response": json.loads(response)}
        bodies_by_component = {"predictor": bodies} | ({"transformer": transformer_bodies} if index < 20 else {})
        for event_type in ("request", "response"):
            for component, component_bodies in bodies_by_component.items():
                attributes = {
                    "id": batch["id"],
                    "type": f"org.kubeflow.serving.inference.{event_type}",
                    "inferenceservicename": "eta",
                    "component": component,
                }
                body = component_bodies[event_type]
                messages.append(build_cloud_event("scored", batch["timestamp_ms"], attributes, body, index % 3))
    return add_row_labels(messages, rows, "scored", "kserve")


def build_oip_messages(rows, registry_url):
    """A REST request has the model name only in its URL, so it is removed from the body."""
    messages = [
        Message("scored", batch["timestamp_ms"], value)
        for batch, request, response in serialize_with_server("kserve", rows)
        for value in (request.replace(b'"model_name": "eta", ', b""), response)
    ]
    assert b"model_name" not in messages[0].value
    return add_row_labels(messages, rows, "scored", "oip")


def build_oip_protobuf_messages(rows, registry_url):
    messages = [
        Message(topic, batch["timestamp_ms"], value)
        for batch, request, response in serialize_with_server("kserve-grpc", rows)
        for topic, value in (("requests", request), ("responses", response))
    ]
    return add_row_labels(messages, rows, "responses", "oip-protobuf")


def build_mlserver_messages(rows, registry_url):
    messages = []
    for batch, request, response, response_headers in serialize_with_server("mlserver", rows):
        key, timestamp_ms = batch["id"].encode(), batch["timestamp_ms"]
        messages += [
            Message("mlserver-input", timestamp_ms, request, key, headers=build_headers(**{"mlserver-model": "eta"})),
            Message("mlserver-output", timestamp_ms, response, key, headers=build_headers(**response_headers)),
        ]
    return add_row_labels(messages, rows, "mlserver-output", "mlserver")


def build_seldon_v1_messages(rows, registry_url):
    """Seldon's Python package serializes the bodies. The headers, which its Go code sets, are built here."""
    messages = []
    for batch, *values in serialize_with_server("seldon", rows):
        for event_type, value in zip(("inference.request", "inference.response", "feedback"), values, strict=True):
            headers = build_headers(
                type=f"io.seldon.serving.{event_type}", requestid=batch["id"], modelid="eta", protocol="seldon"
            )
            delay_ms = LABEL_DELAY_MS if event_type == "feedback" else 0
            messages.append(Message("scored", batch["timestamp_ms"] + delay_ms, value, headers=headers))
    return messages, {"predictions": {"topic": "scored", "format": "seldon-v1"}}


def build_seldon_v2_messages(rows, registry_url):
    """MLServer, which Seldon Core v2 runs, serializes the bodies. Each header is repeated."""
    messages = []
    for batch, request, response in serialize_with_server("mlserver-grpc", rows):
        key = f"0.flow.{batch['id']}".encode()
        headers = build_headers(**{"x-request-id": batch["id"], "pipeline": "flow"}) * 2
        messages += [
            Message("seldon.prod.model.eta.inputs", batch["timestamp_ms"], request, key, headers=headers),
            Message("seldon.prod.model.eta.outputs", batch["timestamp_ms"], response, key, headers=headers),
        ]
    return add_row_labels(messages, rows, "seldon.prod.model.eta.outputs", "seldon-v2")


def serialize_with_java(rows):
    """Yield each row's timestamp in milliseconds, Connect prediction and label, and Debezium insert and update."""
    column_names = ["id", "timestamp_ms", "label_ms", *FEATURE_NAMES, "prediction", "label"]
    csv_text = rows.assign(label_ms=rows.timestamp_ms + LABEL_DELAY_MS)[column_names].to_csv(index=False, header=False)
    class_path = f"{download_maven_jars(f'connect-{KAFKA_VERSION}', *JAVA_JARS)}/*"
    command = ["java", "-XX:TieredStopAtLevel=1", "-cp", class_path, PRODUCERS_DIRECTORY / "ConnectSerializer.java"]
    lines = subprocess.run(command, input=csv_text.encode(), capture_output=True, check=True).stdout.splitlines()
    return zip(rows.timestamp_ms.tolist(), *[lines[start::4] for start in range(4)], strict=True)


def build_connect_messages(rows, registry_url):
    messages = []
    for timestamp_ms, prediction, label, _, _ in serialize_with_java(rows):
        messages += [
            Message("scored", timestamp_ms, prediction),
            Message("outcomes", timestamp_ms + LABEL_DELAY_MS, label),
        ]
    common_keys = {"format": "connect", "id": "trip_id"}
    return messages, {
        "predictions": common_keys | {"topic": "scored", "timestamp": "scored_at", "prediction": "predicted_minutes"},
        "labels": common_keys | {"topic": "outcomes", "timestamp": "ended_at", "label": "minutes"},
    }


def build_debezium_messages(rows, registry_url):
    """A row is inserted with its prediction, and later updated with its label."""
    messages = []
    for timestamp_ms, _, _, insert, update in serialize_with_java(rows):
        messages += [Message("scored", timestamp_ms, insert), Message("scored", timestamp_ms + LABEL_DELAY_MS, update)]
    paths = {"id": "trip_id", "timestamp": "created_at", "prediction": "predicted_minutes", "label": "actual_minutes"}
    return messages, {"predictions": {"topic": "scored", "format": "debezium"} | paths}


def build_registry_messages(format_name, rows, registry_url):
    serialize_prediction, serialize_label = SERIALIZER_FACTORIES[format_name](registry_url)
    messages = []
    for row_id, timestamp_ms, features, prediction, label in iter_rows(rows):
        value, headers = serialize_prediction(row_id, timestamp_ms, features, prediction)
        messages.append(Message("scored", timestamp_ms, value, headers=headers))
        value, headers = serialize_label(row_id, timestamp_ms + LABEL_DELAY_MS, label)
        messages.append(Message("outcomes", timestamp_ms + LABEL_DELAY_MS, value, headers=headers))
    common_keys = {"format": format_name, "id": "request_id", "timestamp": "at | at_ms"}
    return messages, {
        "predictions": common_keys | {"topic": "scored", "features": "inputs", "prediction": "estimate"},
        "labels": common_keys | {"topic": "outcomes", "label": "actual"},
    }


# By format name, except that "plain" and "nested" are both the format "json". Others are compared with the first.
MESSAGE_BUILDERS = frozendict(
    {
        "plain": build_plain_messages,
        "nested": build_nested_messages,
        "cloudevents": build_cloudevents_messages,
        "kserve": build_kserve_messages,
        "oip": build_oip_messages,
        "oip-protobuf": build_oip_protobuf_messages,
        "mlserver": build_mlserver_messages,
        "seldon-v1": build_seldon_v1_messages,
        "seldon-v2": build_seldon_v2_messages,
        "connect": build_connect_messages,
        "debezium": build_debezium_messages,
        **{format_name: partial(build_registry_messages, format_name) for format_name in SERIALIZER_FACTORIES},
    }
)


def build_messages(format_name, rows, registry_url, prefix=""):
    """Return the messages in timestamp order and their model table, with `prefix` before each topic name."""
    messages, model_table = MESSAGE_BUILDERS[format_name](rows, registry_url)
    messages.sort(key=lambda message: message.timestamp)
    for offset, message in enumerate(messages):
        message.topic, message.offset = prefix + message.topic, offset
    return messages, {role: source | {"topic": prefix + source["topic"]} for role, source in model_table.items()}
