"""Record what a release stores, by driving its `trimtab` command and its `Guard` through Apache Kafka.

    PYTHONPATH=tests python -m stored.record_fixtures RELEASE_PYTHON tests/stored/format-N

RELEASE_PYTHON is an interpreter that has the release installed. N is the release's checkpoint format.
"""

import argparse
import gzip
import json
import shutil
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np
from support import traffic
from support.brokers import detect_broker_kind, start_broker
from support.deployment import Deployment, build_events, wait_until
from support.release import GuardProcess, Release

BATCH_SIZE = 100
PENDING_COUNT = 20
TOPIC_SUFFIXES = (
    "blocks",
    "checkpoints",
    "policies",
    "thresholds",
    "history",
    "status",
    "alerts",
    "incidents",
    "retrain",
    "dead-letters",
)
MODEL_VERSIONS = (("eta", "v1"), ("eta", "v2"), ("churn", ""), ("price", "p1"))
# `eta` reports through guards, `churn` through topics, and `price` logs requests and responses separately.
CONFIGURATION = """\
[kafka]
bootstrap_servers = "{address}"
prefix = "stored"
partitions = 1
session_timeout = 6
dead_letter_content = true

[metrics]
port = 0

[models.eta]
reference = "eta.csv"
task = "regression"
segments = "zone"
exclude_features = ["rider"]
tolerance = 6.0
target_rejection = 0.15
max_rejection = 0.4
max_risk = 0.2
audit = 0.05
coverage = 0.85
latency_budget = "50us"
max_model_share = 0.99
model_decisions = ["model"]
max_silence = "2h"
harm_lasts = "3s"

[models.churn]
reference = "churn.csv"
task = "classification"
classes = ["c0", "c1", "c2"]
estimator = "weighted"
observe = true
predictions.topic = "stored-churn.predictions"
labels.topic = "stored-churn.labels"

[models.price]
estimator = "reported"
max_width = 12.0
label_window = "60s"
max_pending = 100
requests = true
predictions.topic = "stored-price.predictions"
predictions.features = "x"
predictions.prediction = "y"
predictions.uncertainty = "spread"
predictions.accepted = "accepted"
predictions.context = "context"
labels.topic = "stored-price.labels"

[models.wide]
estimator = "mahalanobis"
distance_percentile = 95
adapt = false
predictions.topic = "stored-wide.predictions"
labels.topic = "stored-wide.labels"
"""


class Recorder:
    def __init__(self, release: Release, deployment: Deployment) -> None:
        self.release, self.deployment = release, deployment

    def run_command(self, *arguments):
        return self.release.run_python("-m", "trimtab", *arguments, directory=self.deployment.config_path.parent)

    def wait_for_totals(self, model, **minimums):
        def has_totals():
            statuses = [status for status in self.deployment.read_json_values("status") if status["model"] == model]
            return statuses and all(statuses[-1][name] >= minimum for name, minimum in minimums.items())

        wait_until(has_totals)

    def start_guard(self, model, version, **options):
        cache_directory = self.deployment.config_path.parent / f"cache-{model}-{version}"
        return self.release.start_guard(
            model,
            self.deployment.broker.address,
            prefix="stored",
            version=version,
            cache_dir=cache_directory,
            **options,
        )

    def drive_eta(self):
        """Two versions serve. The errors rise in two zones, and the first version is rolled back."""
        row_count = 1_800
        frame = traffic.make_regression_log(row_count)
        frame.loc[400:, "label"] += 30 * (frame.zone[400:] != "north")
        frame.loc[1_400:, "size"] += 25
        frame.loc[1_500::3, "idle"] = np.nan
        rows = frame.to_dict("records")
        with ExitStack() as stack:
            guards = [stack.enter_context(self.start_guard("eta", version)) for version in ("v1", "v2")]
            for start in range(0, row_count, BATCH_SIZE):
                for index in range(start, start + BATCH_SIZE):
                    is_v2, is_pending = index >= 600 and index % 3 == 0, index >= row_count - PENDING_COUNT
                    verdict = serve_request(guards[is_v2], rows[index])
                    # Half of the requests that v2 rejects get no label, so that its labels need weights.
                    if not is_pending and (verdict["accepted"] or not is_v2 or index % 2):
                        guards[is_v2].call("label", rows[index]["id"], rows[index]["label"])
                self.wait_for_totals("eta", predictions=start + BATCH_SIZE)
            guard = guards[0]
            guard.call("failure", "failed", traffic.extract_features(rows[0]), TimeoutError())
            guard.call("note", rows[-1]["id"], {"ticket": 7})
            guard.call("fallback", rows[-1]["id"], answer=101.0, cost=0.5)
            for index in range(PENDING_COUNT):
                guard.call("label", f"early{index}", 100.0)
        with self.start_guard("eta", "v1", queue_size=1) as guard:
            guard.call("set_time", rows[-1]["timestamp"])
            for _ in range(20):  # The queue overflows, and the label that fits is a duplicate.
                guard.call("label", rows[0]["id"], 100.0)
        self.wait_for_totals("eta", duplicate_labels=1, guard_drops=1, model_failures=1)
        history = json.loads(self.run_command("policy", "history", "eta", "--model-version", "v1", "--json"))
        self.run_command("policy", "pin", "eta", history[-2]["version"])
        return [row["id"] for row in rows[-PENDING_COUNT:]]

    def drive_churn(self):
        """Inputs drift and are accepted. Some records are invalid, duplicated or tombstones."""
        row_count = 900
        frame = traffic.make_classification_log(row_count)
        frame.loc[400:, "size"] += 30
        pending_ids = frame.id[-PENDING_COUNT:].tolist()
        stream = [item for item in build_events(frame) if item[0] == "predictions" or item[1]["id"] not in pending_ids]
        for role, event in stream:
            if role == "predictions":
                event["decision"] = "offer" if event["prediction"] == "c0" else "wait"
        self.deployment.send_events("churn", stream)
        self.wait_for_totals("churn", labels_joined=row_count - PENDING_COUNT)
        self.run_command("reference", "accept", "churn")
        last_time = frame.timestamp.iloc[-1]
        self.deployment.send_events(
            "churn",
            [
                stream[0],
                ("predictions", b"{"),
                ("labels", {"id": "q0", "timestamp": last_time + 10**8, "label": "c0"}),
                *[("labels", {"id": f"early{n}", "timestamp": last_time, "label": "c0"}) for n in range(PENDING_COUNT)],
                ("labels", None),
            ],
        )
        self.wait_for_totals("churn", labels=row_count, dead_letters=1, duplicate_predictions=1, tombstones=1)
        return pending_ids

    def drive_wide(self):
        """More features than an estimator reads directly, integer predictions at first, and a pause in traffic."""
        frame = traffic.make_regression_log(220)[["id", "timestamp", "prediction", "label"]]
        features = np.random.default_rng(0).integers(3, size=(66, len(frame)))
        frame = frame.assign(**{f"f{index}": column for index, column in enumerate(features)})
        frame.loc[:4, "prediction"] = 100.0
        frame.loc[5:, "timestamp"] += 100
        self.deployment.send_events("wide", build_events(frame))
        self.wait_for_totals("wide", labels_joined=len(frame))

    def drive_price(self):
        """With no reference and a small `max_pending`, rows expire, are sampled out and stay unpaired."""
        rows = traffic.make_regression_log(1_000, rate=4).to_dict("records")
        stream = []
        for index, row in enumerate(rows):
            header = {"id": row["id"], "timestamp": row["timestamp"], "model_version": "p1"}
            if index < 870 or index % 2:
                stream.append(("predictions", header | {"x": traffic.extract_features(row)}))
            stream.append(("predictions", header | {"y": row["prediction"], "spread": 1 + 5 * row["load"] ** 2}))
            if index % 4:
                stream.append(("labels", header | {"label": row["label"] if index != 501 else "unknown"}))
            if index % 40 == 39:
                self.deployment.send_events("price", stream)
                stream = []
                time.sleep(0.3)
        header = {"timestamp": rows[-1]["timestamp"], "model_version": "p1"}
        response = {"y": 100.0, "spread": 2.0, "accepted": True, "decision": "quote", "context": {"queue": "default"}}
        response["attributions"] = {"load": 0.5}
        stream += [
            ("predictions", header | {"id": f"request{n}", "x": traffic.extract_features(rows[n])}) for n in range(110)
        ]
        stream += [("predictions", header | response | {"id": f"response{n}"}) for n in range(180)]
        stream += [("labels", header | {"id": f"early{n}", "label": 100.0}) for n in range(110)]
        self.deployment.send_events("price", stream)
        self.wait_for_totals("price", requests_unmatched=1, responses_unmatched=1, labels_expired=1)

    def read_topics(self):
        """A sample of each topic's records, as (key, value) pairs."""
        topics = {
            suffix: [(record.key, record.value) for record in self.deployment.read_records(suffix)]
            for suffix in TOPIC_SUFFIXES
        }
        checkpoint = {key: value for key, value in dict(topics["checkpoints"]).items() if value is not None}
        manifests = [(key, value) for key, value in topics["checkpoints"] if key.endswith(b"/manifest")]
        topics["checkpoints"] = [record for record in manifests if msgspec.msgpack.decode(record[1])["unsent"]][-1:]
        for suffix in ("policies", "thresholds", "history", "status"):
            topics[suffix] = select_latest(topics[suffix], lambda key, value: key)
        topics["blocks"] = select_latest(topics["blocks"], lambda key, value: (key, *msgspec.msgpack.decode(value)))
        assert all(topics.values()), f"empty topics: {[suffix for suffix, records in topics.items() if not records]}"
        return checkpoint, {f"stored.{suffix}": records for suffix, records in topics.items()}

    def record_verdicts(self, model, version, policy_version):
        """The verdicts that a new guard gives with the final policy."""
        generate = traffic.make_classification_log if model == "churn" else traffic.make_regression_log
        checks = []
        with self.start_guard(model, version) as guard:
            wait_until(lambda: guard.call("stats")["policy_version"] == policy_version)
            for row in generate(25, seed=1, first_index=50_000).to_dict("records"):
                request = {
                    "request_id": row["id"],
                    "features": traffic.extract_features(row),
                    "prediction": row["prediction"],
                }
                if model == "churn":
                    request["probabilities"] = {name: row[f"p_{name}"] for name in ("c0", "c1", "c2")}
                if model == "price":
                    request["uncertainty"] = 1 + 5 * row["load"] ** 2
                checks.append({"request": request, "verdict": guard.call("check", **request)})
        return {"model": model, "version": version, "checks": checks}

    def record(self, output_directory: Path):
        deployment, directory = self.deployment, self.deployment.config_path.parent
        deployment.config_path.write_text(CONFIGURATION.format(address=deployment.broker.address))
        traffic.make_reference(row_count=1_000).to_csv(directory / "eta.csv", index=False)
        traffic.make_reference(traffic.make_classification_log, row_count=300).to_csv(
            directory / "churn.csv", index=False
        )
        for model in ("churn", "price", "wide"):
            for role in ("predictions", "labels"):
                deployment.create_topic(deployment.get_topic_name(model, role))
        deployment.workers.append(worker := self.release.start_worker(directory))
        wait_until(lambda: "Monitoring price" in worker.log.read_text())
        pending_ids = {"eta": self.drive_eta(), "churn": self.drive_churn()}
        self.drive_wide()
        self.drive_price()  # Last, because unpaired requests and responses wait only 60 s.
        time.sleep(20)  # Longer than the status heartbeat, so that the last status describes the checkpoint.
        deployment.stop_worker(worker)

        checkpoint, topics = self.read_topics()
        statuses = json.loads(self.run_command("status", "--json"))["models"]
        expected = {
            "status": statuses,
            "pending_prediction_ids": pending_ids,
            "pending_label_ids": [f"early{index}" for index in range(PENDING_COUNT)],
            "unpaired_request_id": "request109",
            "unpaired_response_id": "response179",
            "verdicts": [
                self.record_verdicts(model, version, statuses[model]["versions"][version]["policy_version"])
                for model, version in MODEL_VERSIONS
            ],
        }
        output_directory.mkdir(parents=True, exist_ok=True)
        (output_directory / "checkpoint.msgpack").write_bytes(msgspec.msgpack.encode(checkpoint))
        (output_directory / "topics.msgpack.gz").write_bytes(gzip.compress(msgspec.msgpack.encode(topics), mtime=0))
        (output_directory / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        shutil.copyfile(deployment.config_path, output_directory / "trimtab.toml")
        shutil.copyfile(next((directory / "cache-eta-v2").iterdir()), output_directory / "cached-policy.json")


def serve_request(guard: GuardProcess, row):
    guard.call("set_time", row["timestamp"])
    verdict = guard.call(
        "check",
        row["id"],
        traffic.extract_features(row) | {"rider": "private"},
        row["prediction"],
        attributions={"load": row["load"], "size": row["size"] / 200},
        decision="model" if row["load"] < 0.8 else "rule",
        context={"queue": "default"},
    )
    if not verdict["accepted"]:
        guard.call("fallback", row["id"], answer=row["label"] + 1, cost=0.5)
    guard.call("set_time", row["timestamp"] + 0.01)
    return verdict


def select_latest(records, get_kind):
    """The last record of each kind, in offset order."""
    last_indices = {get_kind(key, value): index for index, (key, value) in enumerate(records)}
    return [records[index] for index in sorted(last_indices.values())]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release_python", type=Path)
    parser.add_argument("output_directory", type=Path)
    options = parser.parse_args()
    if (broker_kind := detect_broker_kind()) == "embedded":
        parser.error("recording needs Apache Kafka: a Docker engine, or Java and Maven")
    with (
        TemporaryDirectory() as temporary_directory,
        start_broker(broker_kind, Path(temporary_directory)) as broker,
        Deployment(broker, "stored", Path(temporary_directory)) as deployment,
    ):
        Recorder(Release(str(options.release_python.absolute())), deployment).record(options.output_directory)


if __name__ == "__main__":
    main()
