"""Convert a monitor's output to Kafka messages."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct
from msgspec.json import encode as encode_json
from msgspec.structs import replace

from trimtab.agents.delivery import Message
from trimtab.agents.model_keys import build_thresholds_key, list_version_keys
from trimtab.alerts.retrain import CONTENT_TYPE
from trimtab.broker.history import ShadowVerdicts, build_verdicts_key
from trimtab.columnar.table import encode_msgpack
from trimtab.connection.client import get_model_partition
from trimtab.monitor import Monitor, MonitorOutput
from trimtab.protocol.policy import PolicyBundle, hash_estimator
from trimtab.protocol.topics import Topics, build_record_key
from trimtab.status import ModelStatus

_ESTIMATOR_RESEND_INTERVAL_SECONDS = 3_600.0  # The history topic expires, and a policy there needs its estimator.
_MAX_VERDICTS_PER_MESSAGE = 40_000


class _SentEstimator(Struct, frozen=True):
    """Guards match a policy to its estimator by a hash of the published bytes.

    That hash differs from the policy's own id if another release, with other fields, fitted the estimator.
    """

    stored_id: str
    published_id: str
    sent_at: float  # Unix seconds.


class Publisher:
    """Builds the messages for trimtab's output topics. `partition_counts` is by topic name."""

    def __init__(self, topics: Topics, partition_counts: dict[str, int]) -> None:
        self._topics = topics
        self._partition_counts = partition_counts
        self._sent_estimators: dict[tuple[str, str, str], _SentEstimator] = {}  # By topic, model and version.

    def _build_message(self, topic: str, model: str, key: bytes, value: bytes | None) -> Message:
        """Return a message for the model's partition of `topic`, whatever its key."""
        partition_index = get_model_partition(model, self._partition_counts[topic])
        return Message(topic=topic, key=key, value=value, partition=partition_index)

    def build_policy_messages(
        self, monitor: Monitor, bundles: list[PolicyBundle], wall_time: float
    ) -> Iterator[Message]:
        """Yield the messages for new policies, given oldest first. `wall_time` is in Unix seconds.

        Guards get only the newest policy of each version. The history topic gets all, since shadow verdicts used them.
        """
        for bundle in bundles:
            yield from self._build_bundle_messages(self._topics.history, bundle, wall_time)
        newest_bundles = {bundle.policy.model_version: bundle for bundle in bundles}
        for version, bundle in newest_bundles.items():
            model = bundle.policy.model
            yield from self._build_bundle_messages(self._topics.policies, bundle, wall_time)
            if thresholds := monitor.get_thresholds(version):
                key = build_thresholds_key(model, version)
                yield self._build_message(self._topics.thresholds, model, key, encode_json(thresholds))

    def build_version_tombstones(self, model: str, version: str) -> list[Message]:
        self.forget_estimators(model, version)
        keys = list_version_keys(self._topics, model, version)
        return [self._build_message(topic, model, key, None) for topic, key in keys]

    def build_model_tombstones(self, model: str) -> list[Message]:
        """Return the tombstones of the two keys that every model has: its open alerts, and then its status."""
        return [
            self._build_message(self._topics.policies, model, build_record_key(model, "alerts"), None),
            self._build_message(self._topics.status, model, model.encode(), None),
        ]

    def forget_estimators(self, model: str, version: str | None = None) -> None:
        """Send the estimator again with the next policy of `version`, or of any version if it is None."""
        self._sent_estimators = {
            key: estimator
            for key, estimator in self._sent_estimators.items()
            if key[1] != model or version not in (None, key[2])
        }

    def _build_bundle_messages(self, topic: str, bundle: PolicyBundle, wall_time: float) -> Iterator[Message]:
        """Yield the estimator, unless `topic` has received it recently, and then the policy."""
        model, version = bundle.policy.model, bundle.policy.model_version
        sent_estimator = self._sent_estimators.get((topic, model, version))
        if (
            not sent_estimator
            or sent_estimator.stored_id != bundle.policy.estimator_id
            or wall_time - sent_estimator.sent_at > _ESTIMATOR_RESEND_INTERVAL_SECONDS
        ):
            encoded_estimator = encode_json(bundle.estimator)
            sent_estimator = _SentEstimator(bundle.policy.estimator_id, hash_estimator(encoded_estimator), wall_time)
            self._sent_estimators[topic, model, version] = sent_estimator
            yield self._build_message(topic, model, build_record_key(model, "estimator", version), encoded_estimator)
        policy = replace(bundle.policy, estimator_id=sent_estimator.published_id)
        if topic == self._topics.policies:
            policy = policy.hide_rules(bundle.estimator)
        yield self._build_message(topic, model, build_record_key(model, "policy", version), encode_json(policy))

    def build_verdict_messages(self, model: str, output: MonitorOutput) -> Iterator[Message]:
        """Yield the shadow verdicts for the history topic, where `trimtab explain` reads them."""
        batches = [
            (batch.ids, batch.verdicts.reason, batch.verdicts.policy_version, batch.content_hash)
            for batch in output.decisions
        ]
        columns = [np.concatenate(arrays) for arrays in zip(*batches, strict=True)]
        for start in range(0, sum(map(len, output.decisions)), _MAX_VERDICTS_PER_MESSAGE):
            row_slice = slice(start, start + _MAX_VERDICTS_PER_MESSAGE)
            verdicts = ShadowVerdicts.from_columns(*[column[row_slice] for column in columns])
            yield self._build_message(self._topics.history, model, build_verdicts_key(model), encode_msgpack(verdicts))

    def build_alert_messages(self, output: MonitorOutput) -> Iterator[Message]:
        """Yield the alerts, incidents and retrain triggers."""
        topics = self._topics
        for alert in output.alerts:
            yield Message(topic=topics.alerts, key=alert.model.encode(), value=encode_json(alert))
        for incident in output.incidents:
            yield self._build_message(topics.incidents, incident.model, incident.model.encode(), encode_json(incident))
        for event in output.retrains:
            headers = [("content-type", CONTENT_TYPE.encode())]
            yield Message(topic=topics.retrain, key=event.subject.encode(), value=encode_json(event), headers=headers)

    def build_open_alerts_message(self, monitor: Monitor) -> Message:
        model = monitor.state.model
        key = build_record_key(model, "alerts")
        return self._build_message(self._topics.policies, model, key, encode_json(monitor.get_open_alerts()))

    def build_status_message(self, status: ModelStatus) -> Message:
        return self._build_message(self._topics.status, status.model, status.model.encode(), encode_json(status))
