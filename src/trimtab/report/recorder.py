"""Record a report's data in bounded memory: all alerts, and a sample of the requests with their labels."""

from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.columnar.column import Column
from trimtab.columnar.hashing import hash_ids
from trimtab.columnar.table import Array, Table
from trimtab.monitor import MonitorOutput
from trimtab.monitor.default_labels import get_released_labels
from trimtab.monitor.intake import Decisions, match_class_case
from trimtab.monitor.state import MonitorState
from trimtab.protocol.blocks import NO_REASON_CODE, Block, Predictions, ServedVerdicts
from trimtab.protocol.policy import PolicyBundle
from trimtab.report.frozen_policy import compute_frozen_verdicts, fit_frozen_thresholds
from trimtab.report.history_details import HistoryDetails
from trimtab.report.metric_history import MetricHistory
from trimtab.scoring.block_evaluator import Verdicts, build_requests
from trimtab.scoring.scores import convert_scores
from trimtab.status import Alert
from trimtab.streams.inference.reencoding import change_code_widths, change_score_rule, restrict_to_score_classes
from trimtab.streams.join.fingerprints import HashedPredictions, combine_hashes, hash_predictions
from trimtab.streams.join.matching import find_distinct_indices, find_label_indices, pair_occurrences
from trimtab.streams.rows import Rows, sample_evenly
from trimtab.streams.schema import Schema

FREEZE_AFTER_REQUEST_COUNT = 2_000  # Applies if no reference provides a policy before the first request.
MAX_SAMPLE_ROW_COUNT = 200_000
_MAX_SAMPLE_CELL_COUNT = 8_000_000  # Lowers the row limit for a wide schema, as far as _MIN_SAMPLE_ROW_LIMIT.
_MIN_SAMPLE_ROW_LIMIT = 8_000
_MAX_SAMPLE_LABEL_COUNT = 5 * MAX_SAMPLE_ROW_COUNT
_MAX_REFERENCE_SAMPLE_ROW_COUNT = 8_000
_MAX_VERSION_COUNT = 8_000
_MAX_BATCH_COUNT = 256  # Beyond this, the stored batches are concatenated.
_MAX_KEY = 2**64 - 1


class _SampledRequests(Table):
    rows: Rows
    served_verdicts: Verdicts
    frozen_verdicts: Verdicts


class _SampledLabels(Table):
    key: Array  # The hash of the request's id.
    time: Array
    value: Array  # An encoded outcome.


class ReportData(msgspec.Struct, frozen=True, kw_only=True):
    schema: Schema
    reference_rows: Rows
    served_rows: Rows  # In time order, with their labels.
    frozen_rows: Rows | None  # The same rows, with the frozen policy's verdicts.
    is_frozen_from_start: bool
    is_sampled: bool
    alerts: list[Alert]  # Every state change.
    release_times: dict[str, float]  # The time of each model version's first prediction, in epoch seconds.
    metric_history: MetricHistory
    history: HistoryDetails | None = None  # None for a replay.


def compute_sample_row_limit(schema: Schema) -> int:
    cells_per_row = len(schema.stored_columns) + 3 * len(schema.classes) // 2 + 1
    return min(max(_MAX_SAMPLE_CELL_COUNT // cells_per_row, _MIN_SAMPLE_ROW_LIMIT), MAX_SAMPLE_ROW_COUNT)


class ReportRecorder:
    """Samples by a threshold on the hash of the id, so that a request and its label are kept or dropped together."""

    def __init__(self) -> None:
        self._schema, self._reference_rows = Schema(), Rows.create_empty(0)
        no_verdicts = Verdicts.create_empty(0)
        self._request_batches = [_SampledRequests(Rows.create_empty(0), no_verdicts, no_verdicts)]
        self._label_batches = [_SampledLabels(np.zeros(0, np.uint64), np.zeros(0), np.zeros(0))]
        self._max_sampled_key = _MAX_KEY
        self._alerts: list[Alert] = []
        self._release_times: dict[str, float] = {}
        self._frozen_policy: PolicyBundle | None = None
        self._freeze_time = np.inf  # The frozen policy applies to later requests. Infinity until it is known.
        self._request_count = 0
        self.metric_history = MetricHistory()  # The caller adds the windows that the monitor releases.

    def adopt_types(self, schema: Schema) -> None:
        """Read predictions and features as the monitor's `schema` does, in the recorded rows too."""
        own_schema, tables = self._schema, [self._reference_rows, *[batch.rows for batch in self._request_batches]]
        if schema.score_rule != own_schema.score_rule:
            change_score_rule(own_schema, schema.score_rule, tables)
        if schema.code_widths != own_schema.code_widths:
            change_code_widths(own_schema, schema.code_widths, tables)
        own_schema.classes, own_schema.time_features = schema.classes, schema.time_features

    def set_reference(self, predictions: Predictions, labels: Column | None, policy: PolicyBundle | None) -> None:
        """`policy` is the one that was fitted on this reference. It becomes the frozen policy."""
        sample_indices = sample_evenly(len(predictions), _MAX_REFERENCE_SAMPLE_ROW_COUNT)
        self._schema.add_classes(policy.policy.classes if policy else ())
        self._reference_rows = self._encode_rows(predictions[sample_indices])
        if labels is not None:
            self._reference_rows.label = self._encode_labels(labels[sample_indices])
        if policy:
            self._frozen_policy = fit_frozen_thresholds(policy, predictions[sample_indices])
            self._freeze_time = -np.inf

    def add_block(self, block: Block, output: MonitorOutput, classes: Sequence[str] = ()) -> None:
        """Record `block` and the monitor's `output` for it. `classes` names the columns of the output's class sets."""
        self._schema.add_classes(classes)
        self._alerts += output.alerts
        requests = output.predictions
        if requests is None and block.predictions:
            requests = hash_predictions(block.predictions)
        verdicts = Verdicts.create_empty(len(requests or ()))
        if requests and output.decisions:
            requests, verdicts = _join_decisions(requests, Decisions.concat(output.decisions))
        self._update_frozen_policy(requests.time if requests else np.zeros(0), output.policies)
        if requests:
            self._record_release_times(requests)
            if (is_sampled := requests.key <= self._max_sampled_key).any():
                self._add_requests(requests[is_sampled], verdicts[is_sampled])
        if block.labels:
            values = self._encode_labels(block.labels.label)
            labels = _SampledLabels(hash_ids(block.labels.ids), block.labels.time, values)
            self._label_batches.append(labels[(labels.key <= self._max_sampled_key) & ~np.isnan(labels.value)])
        self._limit_sample_size()

    def build_report_data(self, state: MonitorState | None = None) -> ReportData:
        """`state` is the final state of the monitor, whose `default_label` then applies."""
        requests, labels = _SampledRequests.concat(self._request_batches), _SampledLabels.concat(self._label_batches)
        indices = find_distinct_indices(requests.rows.output_hash, requests.rows.input_hash)
        requests = requests[indices[requests.rows.time[indices].argsort(kind="stable")]]
        label_indices = find_label_indices(requests.rows, labels.key, labels.time)
        rows = replace(requests.rows, label=np.append(labels.value, np.nan)[label_indices])
        if state:
            rows.label = get_released_labels(state, self._schema, rows)
        for table in (self._reference_rows, rows):
            restrict_to_score_classes(self._schema, table)
        has_frozen_verdicts = self._frozen_policy and (rows.time > self._freeze_time).any()
        return ReportData(
            schema=self._schema,
            reference_rows=self._reference_rows,
            served_rows=_attach_verdicts(rows, requests.served_verdicts),
            frozen_rows=_attach_verdicts(rows, requests.frozen_verdicts) if has_frozen_verdicts else None,
            is_frozen_from_start=self._freeze_time == -np.inf,
            is_sampled=self._max_sampled_key < _MAX_KEY,
            alerts=self._alerts,
            release_times=self._release_times,
            metric_history=self.metric_history,
        )

    def _update_frozen_policy(self, request_times: Array, policies: list[PolicyBundle]) -> None:
        """Keep the last policy from before the freeze time or, if there was none, the first one after it."""
        remaining_count = FREEZE_AFTER_REQUEST_COUNT - self._request_count
        if self._freeze_time == np.inf and len(request_times) >= remaining_count:
            self._freeze_time = float(np.sort(request_times)[remaining_count - 1])
        self._request_count += len(request_times)
        for bundle in policies:
            if bundle.policy.time <= self._freeze_time or not self._frozen_policy:
                self._frozen_policy = bundle

    def _record_release_times(self, requests: Predictions) -> None:
        if (versions := requests.version) and versions.codes is not None:
            for code, first_index in zip(*np.unique(versions.codes, return_index=True), strict=True):
                if code >= 0 and len(self._release_times) < _MAX_VERSION_COUNT:
                    self._release_times.setdefault(versions.categories[code], float(requests.time[first_index]))

    def _encode_outcomes(self, outcomes: Column) -> Array:
        """As in the monitor, a text such as "N/A" is missing unless it is a class, in any letter case."""
        folded_names = {name.casefold() for name in self._schema.classes}
        class_texts = [text for text in outcomes.categories if text.casefold() in folded_names]
        return self._schema.encode_outcomes(outcomes.drop_null_texts(class_texts))

    def _encode_rows(self, predictions: Predictions) -> Rows:
        schema, rows = self._schema, Rows.create_empty(len(predictions))
        predictions = convert_scores(predictions, schema.score_rule)
        rows.key, rows.time = hash_ids(predictions.ids), predictions.time
        rows.prediction = self._encode_outcomes(predictions.prediction)
        rows.features = schema.encode_features(predictions.features, len(predictions))
        if schema.classes and predictions.probabilities:
            probabilities = build_requests(predictions, schema.classes).class_probabilities
            rows.model_uncertainty = probabilities.model_uncertainty.astype(np.float32)
            rows.other_class_shares = probabilities.other_class_shares.astype(np.float32)
        if predictions.decision is not None:
            rows.decision = schema.encode_outcomes(predictions.decision)
        return rows

    def _encode_labels(self, labels: Column) -> Array:
        categories = match_class_case(labels.categories, self._schema.classes)
        return self._encode_outcomes(replace(labels, categories=categories))

    def _add_requests(self, requests: HashedPredictions, verdicts: Verdicts) -> None:
        if requests.served is not None:
            verdicts = self._merge_served_verdicts(verdicts, requests.served)
        frozen_verdicts = verdicts
        if self._frozen_policy and (is_after_freeze := requests.time > self._freeze_time).any():
            frozen_verdicts = _select_verdicts(
                is_after_freeze, compute_frozen_verdicts(self._frozen_policy, requests), verdicts
            )
        rows = replace(self._encode_rows(requests), output_hash=requests.output_hash, input_hash=requests.input_hash)
        self._request_batches.append(_SampledRequests(rows, verdicts, frozen_verdicts))

    def _merge_served_verdicts(self, shadow: Verdicts, served: ServedVerdicts) -> Verdicts:
        """Use the service's verdict for each row that has one. A service without a guard provides only the reason."""
        guard_verdicts = Verdicts(
            reason=served.reason,
            uncertainty=shadow.uncertainty,
            lower=served.lower,
            upper=served.upper,
            class_set=self._schema.decode_class_sets(served.classes),
            has_class_set=served.classes.get_present_mask(),
            policy_version=served.policy_version,
        )
        verdicts = _select_verdicts(served.get_guard_mask(), guard_verdicts, shadow)
        return replace(verdicts, reason=np.where(served.reason != NO_REASON_CODE, served.reason, shadow.reason))

    def _limit_sample_size(self) -> None:
        """Lower the sampling threshold until the requests and the labels are within their limits."""
        max_row_count = compute_sample_row_limit(self._schema)
        if len(self._request_batches) + len(self._label_batches) > _MAX_BATCH_COUNT:
            self._request_batches = [_SampledRequests.concat(self._request_batches)]
            self._label_batches = [_SampledLabels.concat(self._label_batches)]
        while (
            sum(map(len, self._request_batches)) > max_row_count
            or sum(map(len, self._label_batches)) > _MAX_SAMPLE_LABEL_COUNT
        ):
            requests = _SampledRequests.concat(self._request_batches)
            labels = _SampledLabels.concat(self._label_batches)
            # A sample keeps at least one id. If that id alone is too frequent, it keeps the id's latest events.
            keys = requests.rows.key if len(requests) else labels.key
            max_key = self._max_sampled_key = max(self._max_sampled_key * 3 // 4, int(keys.min()))
            indices = find_distinct_indices(requests.rows.output_hash, requests.rows.input_hash)
            requests, labels = requests[indices[requests.rows.key[indices] <= max_key]], labels[labels.key <= max_key]
            if max_key == keys.min():
                requests, labels = requests[-max_row_count:], labels[-_MAX_SAMPLE_LABEL_COUNT:]
            self._request_batches, self._label_batches = [requests], [labels]


def _join_decisions(requests: HashedPredictions, decisions: Decisions) -> tuple[HashedPredictions, Verdicts]:
    """Return the requests that have a decision, with its time and in its order, and their verdicts."""
    decision_indices, request_indices = pair_occurrences(
        decisions.content_hash, combine_hashes(requests.output_hash, requests.input_hash)
    )
    joined_requests = replace(requests[request_indices], time=decisions.time[decision_indices])
    return joined_requests, decisions.verdicts[decision_indices]


def _select_verdicts(condition: Array, if_true: Verdicts, if_false: Verdicts) -> Verdicts:
    """The equivalent of `np.where` for verdicts."""
    return Verdicts.concat([if_false, if_true])[np.arange(len(condition)) + condition * len(condition)]


def _attach_verdicts(rows: Rows, verdicts: Verdicts) -> Rows:
    return replace(
        rows,
        reason=verdicts.reason,
        lower=verdicts.lower,
        upper=verdicts.upper,
        class_set=verdicts.class_set,
        has_class_set=verdicts.has_class_set,
    )
