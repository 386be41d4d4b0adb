"""Convert checkpoint format 1 to format 2, which renames fields and groups the detectors.

Each constant is named after a struct of format 1. Records that guards also read have kept their encoded names.
"""

from typing import Any

from trimtab.agents.migrations.converters import map_items, map_struct, map_values

_EPISODE = map_struct(since="started_at", strikes="breach_count", calm="normal_count")
_ALERT_BOOK = map_struct(episodes=("states", map_values(_EPISODE)), changes="pending_changes")
_TASK_EVIDENCE = map_struct(task="task_name", whole_numbers="integer_predictions")
_SLOT = map_struct(words="vocabulary")
_SCHEMA = map_struct(
    slots=("stored_columns", map_items(_SLOT)), seen="feature_has_values", outcome_words="outcome_vocabulary"
)
_ROWS = map_struct(
    doubt="model_uncertainty",
    shares="other_class_shares",
    reported="reported_uncertainty",
    serial="sequence_number",
    doubted_before="flagged_count",
    uncovered="is_uncovered",
    members="class_set",
    has_set="has_class_set",
    labelled_at="labeled_at",
    error="expected_error",
    low="residual_low",
    high="residual_high",
)
_RUN_ROWS = map_struct(rows=_ROWS, order="sort_order", alive="is_live", size="live_count")
_STORE_ROWS = map_struct(runs=map_items(_RUN_ROWS))
_RUN = map_struct(order="sort_order", alive="is_live", size="live_count")
_STORE = map_struct(runs=map_items(_RUN))
_JOIN = map_struct(
    waiting=("pending_predictions", _STORE_ROWS),
    early=("pending_labels", _STORE),
    fallbacks=("pending_fallbacks", _STORE),
    done=("joined_keys", _STORE),
    delay="median_delay_seconds",
)
_STREAM_CLOCK = map_struct(latest="recent_timestamps", quiet="idle_seconds")
_PAUSES = map_struct(last="last_timestamp", longest="longest_pauses")
_PACE = map_struct(idle="idle_seconds", waiting="pending_event_count", events="event_count", furthest="high_watermark")
_SAMPLE = map_struct(rows=_ROWS, offered="offered_count")
_REFERENCE = map_struct(
    inputs=_SAMPLE,
    labelled=("labeled", _SAMPLE),
    inputs_settled="has_final_inputs",
    labels_settled="has_final_labels",
    began="started_at",
)
_STANDARD = map_struct(task="task_name")
_WINDOW = map_struct(parts=("chunks", map_items(_ROWS)), count="row_count", opened="opened_at")
_PROFILE = map_struct(worded="is_categorical", usual_shift="max_reference_shift")
_JOINT = map_struct(columns="column_indices", usual="reference_correlations", limit="limits")
_QUALITY = map_struct(
    low="lower_bounds", high="upper_bounds", known="known_categories", growing="features_with_new_categories"
)
_INPUT_WATCH = map_struct(
    profile=_PROFILE,
    watched="is_monitored",
    joint=("correlations", _JOINT),
    quality=("data_quality", _QUALITY),
    missing="missing_shares",
)
_POOL = map_struct(rows=_ROWS)
_SELECTION = map_struct(labels="label_count")
_FITTER = map_struct(selection=_SELECTION, understudies="candidate_components", mixes="ensembles", fits="fit_count")
_CONFORMAL = map_struct(corrections="level_corrections")
_TUNING = map_struct(
    limit="constraint", wanted="uncapped_rejection", uncovered="uncovered_share", ladder="threshold_levels"
)
_LANE = map_struct(conformal=_CONFORMAL, tuning=_TUNING)
_LANES = map_struct(lanes=("by_name", map_values(_LANE)))
_CALIBRATOR = map_struct(
    labelled=("labeled", _POOL),
    traffic=_POOL,
    trusted=("trusted_rows", _ROWS),
    trusted_for="trusted_labels_remaining",
    fitter=_FITTER,
    lanes=("segments", _LANES),
    untuned="requests_since_tuning",
    unfitted="labels_since_fit",
    unfitted_uncovered="uncovered_labels_since_fit",
    stale="needs_refit",
    sealed="is_frozen",
)
_BUDGET = map_struct(position="refilled_at_request")
_STEERING = map_struct(
    requests="request_count",
    debt="integral_error",
    counted="updated_at_request",
    rung="level_index",
    until="next_update_request",
)
_TALLY = map_struct(budget=("token_bucket", _BUDGET), steerings=("rate_controllers", map_values(_STEERING)))
_SERVING = map_struct(
    tally=("counters", _TALLY), requests="request_count", doubted="flagged_count", guarded="has_guard"
)
_DECISION_WATCH = map_struct(
    predictions=("prediction_profile", _PROFILE),
    decisions=("decision_profile", _PROFILE),
    early=("decision_sample", _SAMPLE),
)
_IMPORTANCE_WATCH = map_struct(
    baseline="baseline_weights",
    attributed="uses_attributions",
    latest="latest_weights",
    sums="attribution_sums",
    windows=map_items(_ROWS),
    excused="explained_features",
    excusable="explainable_features",
)
_SPAN = map_struct(stragglers_left="late_rows_remaining")
_HARM = map_struct(
    evidence="statistic",
    since="started_at",
    lasting="is_sustained",
    latest="recent_shares",
    proven="has_been_normal",
    rows="row_count",
    past=("resolved_periods", map_items(_SPAN)),
)
_OUTCOME_WATCH = map_struct(window=_WINDOW, errors=_HARM, misses=_HARM)
_FALLBACK_LEDGER = map_struct(rejections="rejection_count", gain="total_gain")
_VERSION = map_struct(
    founder="is_baseline_version",
    calibrator=_CALIBRATOR,
    serving=_SERVING,
    pinned="pinned_bundle",
    held_thresholds="pinned_thresholds",
    traffic=("traffic_window", _WINDOW),
    decisions=_DECISION_WATCH,
    importance=_IMPORTANCE_WATCH,
    outcomes=_OUTCOME_WATCH,
    segments=map_values(_OUTCOME_WATCH),
    fallback=("fallback_statistics", _FALLBACK_LEDGER),
    last_request="last_prediction_count",
    news="has_new_rows",
)
_HALVES = map_struct(since="received_at")
_RUN_HALVES = map_struct(rows=_HALVES, order="sort_order", alive="is_live", size="live_count")
_STORE_HALVES = map_struct(runs=map_items(_RUN_HALVES))
_PAIRING = map_struct(requests=_STORE_HALVES, responses=_STORE_HALVES, now="elapsed_seconds")
_STATE = map_struct(
    alerts=_ALERT_BOOK,
    task=("task_inference", _TASK_EVIDENCE),
    schema=_SCHEMA,
    join=("label_join", _JOIN),
    prediction_clock=_STREAM_CLOCK,
    label_clock=_STREAM_CLOCK,
    first_time="first_prediction_time",
    prediction_pauses=_PAUSES,
    join_pauses=_PAUSES,
    pace=("schedule", _PACE),
    reference=_REFERENCE,
    reference_source="reference_hash",
    standard=("baseline", _STANDARD),
    traffic=("traffic_window", _WINDOW),
    inputs=_INPUT_WATCH,
    versions=map_values(_VERSION),
    versions_made="created_version_count",
    commands="command_results",
    pairing=("request_join", _PAIRING),
)
_POSITIONS = map_struct(applied="offsets", rows="row_indices")
_CHECKPOINT = map_struct(state=_STATE, positions=("applied_offsets", _POSITIONS))


def convert_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    checkpoint: dict[str, Any] = _CHECKPOINT(stored)
    state = checkpoint["state"]
    state["detectors"] = {"features": {"statistics": state.pop("inputs")}}
    for version in state["versions"].values():
        _group_version_detectors(version)
    return checkpoint


def _group_version_detectors(version: dict[str, Any]) -> None:
    decisions, overall, segments = version.pop("decisions"), version.pop("outcomes"), version.pop("segments")
    version["label_batch"] = version["label_window"] = overall["window"]
    version["segment_label_windows"] = {name: segment["window"] for name, segment in segments.items()}
    version["detectors"] = {
        "target_conflict": {"capped_window_count": decisions.pop("binding")},
        "decisions": decisions,
        "estimated_errors": {"is_high": version.pop("estimate_is_high")},
        "importance": version.pop("importance"),
        "degradation": _build_degradation_detector(overall["errors"]),
        "coverage": {"overall": _build_coverage_test(overall), "segments": map_values(_build_coverage_test)(segments)},
    }


def _build_degradation_detector(errors: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one test, of the bad share. Its state continues as the test of the primary event."""
    return {
        "primary": {name: errors[name] for name in ("statistic", "started_at", "is_sustained")},
        "has_been_normal": errors["has_been_normal"],
        "alarm_row_count": errors.get("row_count", 0),
        "resolved_periods": errors.get("resolved_periods", []),
        "grace_window_count": 15,
    }


def _build_coverage_test(outcome_watch: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in outcome_watch["misses"].items() if name != "has_been_normal"}
