"""`Guard`, the public API for a service."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from time import time
from typing import Any, Self

import msgspec

from trimtab.columnar.containers import SCALAR_TYPES, to_scalar
from trimtab.columnar.values import to_feature_name
from trimtab.connection.client import build_client_options
from trimtab.connection.config_file import parse_security, read_connection_options
from trimtab.connection.security import Security
from trimtab.guard.batch_verdicts import compute_batch_verdicts
from trimtab.guard.batches import RequestBatch, split_requests
from trimtab.guard.cache import PolicyCache
from trimtab.guard.lifecycle import GuardLifecycle
from trimtab.guard.telemetry import CHARACTERS_PER_FEATURE, Event, build_annotations
from trimtab.protocol.context import encode_context
from trimtab.protocol.events import project_embedding, to_class_probabilities
from trimtab.protocol.naming import to_named_features
from trimtab.protocol.open_alerts import OpenAlert
from trimtab.protocol.policy import FeatureNaming
from trimtab.protocol.probabilities import ProbabilityScaleError
from trimtab.protocol.topics import DEFAULT_PREFIX, Topics, validate_model_name
from trimtab.protocol.verdict import Reason, Verdict
from trimtab.scoring.compiled_policy import CompiledPolicy, read_bundle

log = logging.getLogger("trimtab.guard")
_NO_POLICY_VERDICT = Verdict(True, Reason.NO_POLICY)


class GuardStats(msgspec.Struct, frozen=True):
    """The result of `Guard.stats`. `queued` and `dropped` count events."""

    connected: bool
    policy_version: int  # 0 if there is no policy.
    policy_age: float | None  # Seconds since the policy was received.
    queued: int
    dropped: int
    refused_policies: int


class Guard(GuardLifecycle):
    """Computes verdicts from the current policy, and reports them to Kafka. docs/guard.md describes the parameters.

    It is safe under threads and forks. Only `close` waits for the network.
    """

    def __init__(
        self,
        model: str,
        bootstrap_servers: str | list[str] | None = "localhost:9092",
        *,
        version: str | int = "",
        prefix: str = DEFAULT_PREFIX,
        feature_names: Sequence[str] = (),
        classes: Sequence[Any] = (),
        queue_size: int = 100_000,
        cache_dir: str | Path | None = None,
        security: Mapping[str, Any] | Security | None = None,
        kafka: Mapping[str, Any] | None = None,
        clock: Callable[[], float] = time,
    ) -> None:
        naming = FeatureNaming(format=1, features=[*map(str, feature_names)], classes=[*map(str, classes)])
        super().__init__(validate_model_name(model), to_feature_name(version), naming)
        self._clock = clock
        self._decision_error_count = self._scale_error_count = 0
        if bootstrap_servers:
            client_options = build_client_options(bootstrap_servers, parse_security(security)) | dict(kafka or {})
            topics = Topics.from_prefix(prefix)
            self._enable_reporting(queue_size)
            self._open_cache(PolicyCache(cache_dir, bootstrap_servers, prefix, model, self.version))
            self._open_connection(client_options, topics)

    @classmethod
    def from_config(cls, path: str | Path, model: str, **options: Any) -> Self:
        """Create a guard from the `[kafka]` table of the trimtab.toml at `path`. `options` take precedence."""
        return cls(model, **read_connection_options(Path(path)) | options)

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        """Create a guard with one fixed policy, such as the one that `trimtab replay` writes. It sends nothing."""
        bundle = read_bundle(Path(path)).disable_rate_control()
        guard = cls(bundle.policy.model, None, version=bundle.policy.model_version)
        guard._replace_policy(bundle, Path(path).stat().st_mtime)
        return guard

    def check(
        self,
        request_id: Any,
        features: Any,
        prediction: Any,
        *,
        probabilities: Any = None,
        uncertainty: Any = None,
        embedding: Any = None,
        attributions: Any = None,
        decision: Any = None,
        context: Any = None,
    ) -> Verdict:
        """Return the verdict on one prediction, and queue it for reporting. An invalid value raises no error."""
        # This is the service's request path: each added call or attribute lookup is a measurable cost.
        if self._needs_reconnect:
            self._reconnect_after_fork()
        policy, annotations, now = self._policy, None, self._clock()
        try:
            if type(prediction) is not float and type(prediction) not in SCALAR_TYPES:
                prediction = to_scalar(prediction)
            if uncertainty is not None and type(uncertainty) not in SCALAR_TYPES:
                uncertainty = to_scalar(uncertainty)
            if type(features) is not dict:
                features = to_named_features(features, self._naming.features)
            if embedding is not None:
                features = features | project_embedding(embedding)
            if probabilities is not None:
                probabilities = to_class_probabilities(probabilities, self._naming.classes)
            if policy is None:
                feature_copy, verdict = features.copy(), _NO_POLICY_VERDICT
            else:
                feature_copy = policy.copy_features(features)
                verdict = policy.evaluate_row(request_id, feature_copy, prediction, probabilities, uncertainty, now)
        except Exception as error:  # The special methods of an argument may raise any error.
            features, feature_copy, probabilities, verdict = {}, {}, None, _evaluate_invalid_request(policy)
            if type(error) is ProbabilityScaleError:
                self._log_scale_error(error)
        telemetry, event_size = self._telemetry, len(features)
        if attributions is not None or decision is not None or context is not None:
            decision = self._call_decision(decision, verdict) if callable(decision) else decision
            annotations = build_annotations(features, decision, attributions, context)
            _, attributions, context_json = annotations
            event_size += len(attributions or ()) + len(context_json or ()) // CHARACTERS_PER_FEATURE
        if self._is_reporting:
            event = (request_id, now, feature_copy, prediction, probabilities, uncertainty, verdict, annotations)
            telemetry.put_event(telemetry.checks, event, self._queue_size, event_size)
        return verdict

    def check_many(
        self, request_ids: Iterable[Any], features: Any, predictions: Iterable[Any], **columns: Iterable[Any] | None
    ) -> list[Verdict]:
        """Return the verdict of `check` for each row.

        `features` is a matrix, a data frame or a list of rows. `columns` are keywords of `check`, with one entry for
        each row. Raises ValueError if the lengths differ.
        """
        if self._needs_reconnect:
            self._reconnect_after_fork()
        verdicts = []
        for batch in split_requests(request_ids, features, predictions, columns):
            verdicts += self._check_batch(batch)
        return verdicts

    def failure(self, request_id: Any, features: Any, error: BaseException) -> Verdict:
        """Call this instead of `check` if the model raised `error` or timed out. The verdict is always a rejection."""
        reason = Reason.MODEL_TIMEOUT if issubclass(type(error), TimeoutError) else Reason.MODEL_ERROR
        verdict = Verdict(False, reason, policy_version=self._policy.bundle.policy.version if self._policy else 0)
        try:
            features = to_named_features(features, self._naming.features)
        except Exception:
            features = {}
        # Only the error's type is recorded: its message may contain a secret or an excluded feature.
        annotations = build_annotations(features, None, None, {"error": type(error).__name__})
        event = (request_id, self._clock(), features, None, None, None, verdict, annotations)
        self._report_event("checks", event, len(features))
        return verdict

    def label(self, request_id: Any, outcome: Any) -> None:
        """Report the true outcome of a request."""
        self._report_event("labels", (request_id, self._clock(), to_scalar(outcome)))

    def fallback(self, request_id: Any, *, answer: Any = None, cost: float = 0.0) -> None:
        """Report the fallback's `answer`, and its `cost` in the units of the model's error."""
        self._report_event("fallbacks", (request_id, to_scalar(answer), to_scalar(cost)))

    def note(self, request_id: Any, context: Any) -> None:
        """Add `context` to what `trimtab explain` shows for a request, even one that had no prediction."""
        context_json = encode_context(context)
        event_size = len(context_json) // CHARACTERS_PER_FEATURE
        self._report_event("notes", (request_id, self._clock(), context_json), event_size)

    def alerts(self) -> tuple[OpenAlert, ...]:
        """Return the open alerts of all the model's versions, as last received, with the most severe first."""
        if self._needs_reconnect:
            self._reconnect_after_fork()
        return self._subscription.alerts.alerts

    def stats(self) -> GuardStats:
        policy = self._policy
        return GuardStats(
            connected=bool(self._kafka_thread and self._kafka_thread.is_connected),
            policy_version=policy.bundle.policy.version if policy else 0,
            policy_age=time() - self._received_at if policy else None,
            queued=len(self._telemetry),
            dropped=self._telemetry.dropped_count,
            refused_policies=self._subscription.refused_count,
        )

    def _check_batch(self, batch: RequestBatch) -> list[Verdict]:
        """Evaluate `batch` with array operations if possible, and otherwise row by row."""
        return self._check_vectorized(batch, self._clock) or [
            self.check(*arguments, **keywords) for *arguments, keywords in batch.iterate_rows()
        ]

    def _check_vectorized(self, batch: RequestBatch, get_timestamps: Callable[[], Any]) -> list[Verdict] | None:
        """Return None if `batch` needs `check`. `get_timestamps` returns one Unix time, or one for each row."""
        policy = self._policy
        if not policy or not batch.is_vectorizable:
            return None
        if not (table := batch.build_table(policy.bundle, self._naming, get_timestamps())):
            return None
        verdicts = compute_batch_verdicts(policy.bundle, self._counters, table, batch.predictions)
        if self._is_reporting:
            self._telemetry.put_batch(table, self._queue_size)
        return verdicts

    def _log_scale_error(self, error: ProbabilityScaleError) -> None:
        """Log the error if the count is a power of two."""
        self._scale_error_count += 1
        if self._scale_error_count.bit_count() == 1:
            message = "A request of model %s is unscorable because of its `probabilities` (error %d). %s."
            log.warning(message, self.model, self._scale_error_count, error)

    def _call_decision(self, decide: Callable[[Verdict], Any], verdict: Verdict) -> Any:
        """Return None if `decide` raises an error. The error's type is logged if the count is a power of two."""
        try:
            return decide(verdict)
        except Exception as error:
            self._decision_error_count += 1
            if self._decision_error_count.bit_count() == 1:
                message = "The `decision` function of model %s raised %s (error %d), so no decision was recorded."
                log.warning(message, self.model, type(error).__name__, self._decision_error_count)
            return None

    def _report_event(self, queue_name: str, event: Event, event_size: int = 0) -> None:
        if self._needs_reconnect:
            self._reconnect_after_fork()
        if self._is_reporting:
            self._telemetry.put_event(getattr(self._telemetry, queue_name), event, self._queue_size, event_size)


def _evaluate_invalid_request(policy: CompiledPolicy | None) -> Verdict:
    """Return the verdict on a request with no prediction: `unscorable`, or `observed` if `observe` is on."""
    return policy.evaluate_row("", {}, None, None, None, 0.0) if policy else _NO_POLICY_VERDICT
