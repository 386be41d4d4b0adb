"""An inference service as a user would write it: a model, a guard, a fallback and a retraining job."""

from collections import deque
from functools import partial
from pathlib import Path
from time import monotonic, time_ns

import msgspec
import numpy as np

from trimtab import Guard
from trimtab.columnar.table import Array
from trimtab.config import KafkaConfig
from trimtab.demo.simulator import FEATURE_NAMES, DeliverySimulator, predict_fallback, train_model

MODEL_NAME = "eta"
REQUESTS_PER_SECOND = 400
LABEL_DELAY_SECONDS = 2.0
SERVE_INTERVAL_SECONDS = 0.04  # The pause between calls to `serve_requests`.
_MAX_BACKLOG_SECONDS = 0.5  # Limits the burst of requests after a stall.
_TRAINING_ROW_COUNT = 6_000
_REFERENCE_ROW_COUNT = 3_000


class _PendingOrders(msgspec.Struct, frozen=True):
    """Orders that were served, and whose labels are due at the monotonic time `due_at`."""

    due_at: float
    order_ids: range
    features: Array
    delivery_minutes: Array


class DemoService:
    """Serves simulated orders through a guard, which caches its policy in `cache_directory`."""

    def __init__(self, cache_directory: Path, kafka: KafkaConfig) -> None:
        self.simulator = DeliverySimulator()
        self.version = "1"
        self._rng = np.random.default_rng(0)
        self._served_at = monotonic()
        self._next_order_id = time_ns() // 1_000_000  # Based on the clock, so that a restart repeats no id.
        self._model = train_model(*self.simulator.generate_orders(self._rng, _TRAINING_ROW_COUNT))
        self._create_guard = partial(
            Guard,
            MODEL_NAME,
            kafka.servers,
            prefix=kafka.prefix,
            security=kafka.security,
            feature_names=FEATURE_NAMES,
            cache_dir=cache_directory,
        )
        self._guard = self._create_guard(version=self.version)
        self._pending_orders: deque[_PendingOrders] = deque()
        self._training_rows: deque[tuple[Array, float]] = deque(maxlen=_TRAINING_ROW_COUNT)

    def write_reference(self, path: Path) -> None:
        features, delivery_minutes = self.simulator.generate_orders(self._rng, _REFERENCE_ROW_COUNT)
        table = np.column_stack([features, self._model.predict(features), delivery_minutes, np.ones(len(features))])
        header = ",".join([*FEATURE_NAMES, "prediction", "label", "model_version"])
        # The write is atomic, because a worker may read the file as soon as it exists.
        temporary_path = path.with_suffix(".partial")
        np.savetxt(temporary_path, table, fmt="%.6g", delimiter=",", header=header, comments="")
        temporary_path.replace(path)

    def has_policy(self) -> bool:
        return bool(self._guard.stats().policy_version)

    def serve_requests(self) -> None:
        """Serve the orders that arrived since the previous call, and send the labels that are due."""
        now = monotonic()
        order_count = int(min(now - self._served_at, _MAX_BACKLOG_SECONDS) * REQUESTS_PER_SECOND)
        if not order_count:
            return
        order_ids = range(self._next_order_id, self._next_order_id + order_count)
        self._next_order_id, self._served_at = order_ids.stop, now
        features, delivery_minutes = self.simulator.generate_orders(self._rng, order_count)
        predictions, fallback_answers = self._model.predict(features), predict_fallback(features)
        for order_id, row, prediction, answer in zip(order_ids, features, predictions, fallback_answers, strict=True):
            if not self._guard.check(order_id, row, prediction).accepted:
                self._guard.fallback(order_id, answer=answer)
        self._pending_orders.append(_PendingOrders(now + LABEL_DELAY_SECONDS, order_ids, features, delivery_minutes))
        while self._pending_orders[0].due_at <= now:
            self._send_labels(self._pending_orders.popleft())

    def _send_labels(self, orders: _PendingOrders) -> None:
        for order_id, row, label in zip(orders.order_ids, orders.features, orders.delivery_minutes, strict=True):
            self._guard.label(order_id, label)
            self._training_rows.append((row, label))

    def retrain_model(self) -> int:
        """Train a new version on the latest labeled orders, and serve it. Returns the number of training rows."""
        self.version = str(int(self.version) + 1)
        features, labels = zip(*self._training_rows, strict=True)
        self._model = train_model(np.array(features), np.array(labels))
        self._guard.close()
        self._guard = self._create_guard(version=self.version)
        return len(labels)

    def close(self) -> None:
        self._guard.close(timeout=1)
