"""Seeded traffic for a model whose errors are known, and a harness that runs it through a monitor."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from trimtab.columnar.column import Column
from trimtab.monitor import Monitor
from trimtab.monitor.intake import Decisions
from trimtab.protocol.blocks import Block, Fallbacks, Labels, Predictions
from trimtab.protocol.events import build_text_column, encode_ids
from trimtab.protocol.verdict import IS_REJECTED, Reason
from trimtab.settings import Settings

START_TIMESTAMP = 1_780_000_000.0
NON_FEATURE_COLUMNS = ("id", "timestamp", "prediction", "label", "model_version", "uncertainty", "decision")


def make_regression_log(row_count, seed=0, first_index=0, rate=20.0):
    """Errors grow with `load`. They are independent of `idle` and `size`. `rate` is in rows a second."""
    rng = np.random.default_rng([seed, first_index])
    frame = pd.DataFrame(
        {
            "id": [f"q{index}" for index in range(first_index, first_index + row_count)],
            "timestamp": START_TIMESTAMP + np.arange(first_index, first_index + row_count) / rate,
            "load": rng.random(row_count),
            "size": rng.normal(100, 10, row_count),
            "idle": rng.normal(0, 1, row_count),
            "zone": rng.choice(["north", "south", "east"], row_count, p=[0.6, 0.3, 0.1]),
        }
    )
    frame["prediction"] = 50 + 0.5 * frame["size"]
    frame["label"] = frame.prediction + rng.normal(0, 1 + 5 * frame.load**2)
    return frame


def make_classification_log(row_count, seed=0, first_index=0, classes=3):
    """The probabilities are calibrated, and less confident as `load` grows."""
    rng, frame = np.random.default_rng([seed, first_index, 1]), make_regression_log(row_count, seed, first_index)
    probabilities = np.exp(rng.normal(0, 1, (row_count, classes)) * (5 - 4 * frame.load.to_numpy()[:, None]))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    names = np.array([f"c{index}" for index in range(classes)])
    frame["prediction"] = names[probabilities.argmax(axis=1)]
    frame["label"] = names[
        (probabilities.cumsum(axis=1) < rng.random((row_count, 1))).sum(axis=1).clip(max=classes - 1)
    ]
    return frame.join(pd.DataFrame(probabilities, columns=names).add_prefix("p_"))


def make_reference(make_log=make_regression_log, row_count=3_000, **options):
    return make_log(row_count, first_index=10_000_000, **options)


def build_column(series):
    return Column.from_values(series.astype(object).where(series.notna(), None).tolist())


def build_predictions(frame):
    block = Predictions(
        encode_ids(frame.id.tolist()), frame.timestamp.to_numpy(float), build_column(frame.prediction), {}
    )
    for name in frame:
        if name.startswith("p_"):
            block.probabilities[name[2:]] = build_column(frame[name])
        elif name not in NON_FEATURE_COLUMNS:
            block.features[name] = build_column(frame[name])
    block.uncertainty = build_column(frame.uncertainty) if "uncertainty" in frame else None
    block.decision = build_column(frame.decision) if "decision" in frame else None
    block.version = build_text_column(frame.model_version.tolist()) if "model_version" in frame else None
    return block


def build_labels(frame, delay=0.0):
    return Labels(encode_ids(frame.id.tolist()), frame.timestamp.to_numpy(float) + delay, build_column(frame.label))


def extract_features(row):
    return {name: value for name, value in row.items() if name not in NON_FEATURE_COLUMNS and not name.startswith("p_")}


@dataclass
class MonitorHarness:
    """A monitor in shadow mode. Whether a request gets a label may depend on its verdict."""

    monitor: Monitor
    alerts: list = field(default_factory=list)
    retrains: list = field(default_factory=list)
    incidents: list = field(default_factory=list)
    policies: list = field(default_factory=list)
    pending_labels: pd.DataFrame | None = None

    @classmethod
    def from_reference(cls, reference=None, **settings):
        harness = cls(Monitor("m", Settings(**settings)))
        if reference is not None:
            outcomes = build_column(reference.label) if "label" in reference else None
            harness.record_output(harness.monitor.set_reference(build_predictions(reference), outcomes))
        return harness

    def record_output(self, output):
        self.alerts += output.alerts
        self.retrains += output.retrains
        self.incidents += output.incidents
        self.policies += output.policies
        return output

    def run_traffic(
        self, frame, label_delay_seconds=10.0, is_labeled=lambda rows: np.ones(len(rows), bool), fallback=None
    ):
        """Send `frame` in blocks, and return it with each row's verdict. A delay of None sends no labels."""
        block_size, served = max(200, len(frame) // 400), []
        for start in range(0, len(frame), block_size):
            rows = frame.iloc[start : start + block_size]
            block = Block(1, "m", build_predictions(rows))
            if self.pending_labels is not None:
                is_due = self.pending_labels.timestamp <= rows.timestamp.iloc[-1]
                block.labels, self.pending_labels = (
                    build_labels(self.pending_labels[is_due]),
                    self.pending_labels[~is_due],
                )
            rows = rows.merge(self.build_verdict_frame(self.record_output(self.monitor.process_block(block))), on="id")
            if fallback and len(rejected := rows[~rows.accepted]):
                answer, cost = fallback(rejected)
                report = Fallbacks(encode_ids(rejected.id.tolist()), build_column(answer), np.full(len(rejected), cost))
                self.monitor.process_block(Block(1, "m", fallbacks=report))
            if label_delay_seconds is not None:
                labels = rows.loc[is_labeled(rows), ["id", "timestamp", "label"]]
                self.pending_labels = pd.concat(
                    [self.pending_labels, labels.assign(timestamp=labels.timestamp + label_delay_seconds)]
                )
            served.append(rows)
        return pd.concat(served, ignore_index=True)

    def build_verdict_frame(self, output):
        decisions = Decisions.concat(output.decisions)
        verdicts, classes = decisions.verdicts, np.array(self.monitor.state.schema.classes)
        return pd.DataFrame(
            {
                "id": np.strings.decode(decisions.ids),
                "accepted": ~IS_REJECTED[verdicts.reason],
                "reason": np.array(list(Reason))[verdicts.reason],
                "score": verdicts.uncertainty,
                "lower": verdicts.lower,
                "upper": verdicts.upper,
                "policy": verdicts.policy_version,
                "classes": [set(classes[np.flatnonzero(row)]) for row in verdicts.class_set],
                **{f"quantile_{level}": column.numbers for level, column in verdicts.quantiles.items()},
            }
        )

    def get_alerts(self, kind=None, state="firing"):
        return [alert for alert in self.alerts if alert.state == state and kind in (None, alert.kind)]

    def get_paging_alerts(self):
        return [alert for alert in self.get_alerts() if alert.severity != "info"]

    def get_version_status(self, name=""):
        return self.monitor.get_status().versions[name]

    def is_bad(self, served):
        if served.label.dtype.kind != "f":
            return served.label != served.prediction
        return (served.label - served.prediction).abs() > self.monitor.get_status().tolerance


def compute_coverage(served):
    if served.label.dtype.kind == "f":
        return served.label.between(served.lower, served.upper).mean()
    return np.mean([label in class_set for label, class_set in zip(served.label, served.classes, strict=True)])


def compute_rejection_rate(served):
    return 1 - served.accepted.mean()
