"""Train a shadow version for each retrain trigger, and promote it when `trimtab compare` passes it."""

import json
import logging
import subprocess
import sys
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self
from uuid import UUID

import duckdb
import pandas as pd
from confluent_kafka import Consumer, KafkaException
from mlflow.entities.model_registry import ModelVersion
from sklearn.base import BaseEstimator

from examples.retraining.registry import get_serving_versions, promote_version, register_once

TRAINING_ROW_COUNT = 5_000
MAX_ROW_AGE = "7d"  # The commands read this whole range, so shorten it for a busy model.
MAX_TRAINING_SECONDS = 6 * 3_600  # After this long, Kafka gives the trigger to another consumer of the group.

log = logging.getLogger(__name__)


@dataclass
class Pipeline:
    """The retraining of one model. After an exception, enter a new `with` block to retry the uncommitted trigger."""

    model_name: str
    config_path: Path  # The workers' trimtab.toml.
    fit_model: Callable[[pd.DataFrame], BaseEstimator]  # Takes the rows that `trimtab samples` exports.

    def __enter__(self) -> Self:
        kafka = tomllib.loads(self.config_path.read_text("utf-8"))["kafka"]
        topic = f"{kafka.get('prefix', 'trimtab')}.retrain"
        self._consumer = Consumer(
            {
                "bootstrap.servers": kafka["bootstrap_servers"],  # Add the cluster's TLS and SASL options here.
                "group.id": f"{topic}.{self.model_name}",
                "auto.offset.reset": "earliest",
                "enable.auto.commit": False,
                "session.timeout.ms": 10_000,
                "max.poll.interval.ms": 1_000 * MAX_TRAINING_SECONDS,
            }
        )
        self._consumer.subscribe([topic])
        return self

    def __exit__(self, *_: object) -> None:
        self._consumer.close()

    def process_trigger(self, timeout_seconds: float) -> ModelVersion | None:
        """Return the version for the model's next trigger, or None if the topic is idle for `timeout_seconds`."""
        while (message := self._consumer.poll(timeout_seconds)) is not None:
            if message.error():
                raise KafkaException(message.error())
            if message.key() != self.model_name.encode():
                continue
            try:
                trigger_id = UUID(str(json.loads(message.value())["id"]))
            except (KeyError, TypeError, ValueError) as error:
                log.error("Skipped the invalid trigger at offset %d: %r", message.offset(), error)
                continue
            version = register_once(self.model_name, trigger_id, lambda: self.fit_model(self._export_rows()))
            self._consumer.commit(message, asynchronous=False)  # Last, so that a crash causes a redelivery.
            return version
        return None

    def evaluate_shadow(self) -> dict[str, Any] | None:
        """Promote the shadow version if it is no worse than the champion. Return the comparison, if there is one."""
        champion, shadow = get_serving_versions(self.model_name)
        if shadow is None:
            return None
        result = self._run_trimtab("compare", champion, shadow, "--json")
        if result.returncode == 0:
            promote_version(self.model_name, shadow)
        elif not result.stdout:  # For example, the service has not loaded the shadow version yet.
            log.warning("trimtab compare failed with exit code %d, so version %s waits", result.returncode, shadow)
            return None
        return json.loads(result.stdout)

    def _export_rows(self) -> pd.DataFrame:
        """Return the champion's latest labeled rows. A shadow's rows would repeat the same requests."""
        champion, _ = get_serving_versions(self.model_name)
        with TemporaryDirectory() as temporary_directory:
            path = Path(temporary_directory, "rows.parquet")
            options = f"--model-version={champion}", f"--count={TRAINING_ROW_COUNT}", f"--out={path}"
            self._run_trimtab("samples", *options).check_returncode()
            return duckdb.read_parquet(str(path)).df()

    def _run_trimtab(self, command: str, *arguments: str) -> subprocess.CompletedProcess[bytes]:
        arguments = (command, self.model_name, *arguments, f"--since={MAX_ROW_AGE}", f"--config={self.config_path}")
        return subprocess.run([sys.executable, "-m", "trimtab", *arguments], stdout=subprocess.PIPE)
