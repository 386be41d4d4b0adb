"""The health of trimtab's workers, and the events that were lost or not usable."""

from dashboards.board import assemble_dashboard
from dashboards.panels import (
    RATIO_UNIT,
    build_value_mappings,
    create_problem_timeline,
    create_state_timeline,
    create_time_series,
)
from dashboards.queries import build_problem_query, build_rate_query


def _create_counter_panel(title, description, *counters):
    queries = {f"{{{{model}}}}: {name.replace('_', ' ')}": build_rate_query(name) for name in counters}
    return create_time_series(title, description, "cps", queries)


def _build_worker_series(query):
    """Return {legend: query} for trimtab's workers only, because other programs export the same metrics."""
    return {"{{instance}}": f"{query} and on (job, instance) max_over_time(trimtab_worker_ready[1h])"}


def _create_worker_panels():
    return [
        create_state_timeline(
            "Workers",
            "A worker is ready when it has joined the consumer group and restored its models, and Kafka accepts its "
            "messages.",
            _build_worker_series("(up + trimtab_worker_ready or on (job, instance) 0 * up)"),
            build_value_mappings({0: ("down", "red"), 1: ("not ready", "orange"), 2: ("ready", "green")}),
            width=24,
        ),
        create_time_series(
            "Consumer lag",
            "Records not yet fetched. While the lag grows, policies and alerts are delayed.",
            "short",
            {"{{topic}}": "sum by (topic) (trimtab_consumer_lag_records)"},
        ),
        create_time_series(
            "Checkpoint age",
            "The time since the last checkpoint, for partitions that have traffic. The interval is 3 s to 2 min, "
            "depending on the size of the state.",
            "s",
            {
                "partition {{partition}}": "time() - max by (partition) (trimtab_last_checkpoint_timestamp_seconds) "
                f"and on (partition) {build_rate_query('blocks', 'partition')} > 0"
            },
        ),
        create_time_series(
            "Blocks",
            "Records read from the block topic per second, and the number of them that were unusable.",
            "cps",
            {
                "{{instance}}": build_rate_query("blocks", "instance"),
                "unusable": build_rate_query("unusable_blocks", ""),
            },
        ),
        create_time_series(
            "CPU",
            "A worker can use at most about one core, which is 100%. If it is near 100%, start another worker.",
            RATIO_UNIT,
            _build_worker_series("rate(process_cpu_seconds_total[$__rate_interval])"),
        ),
        create_time_series(
            "Memory",
            "Resident memory. A higher max_pending uses more.",
            "bytes",
            _build_worker_series("process_resident_memory_bytes"),
        ),
        create_time_series(
            "Models",
            "The number of models that each worker monitors.",
            "none",
            {"{{instance}}": "count by (instance) (trimtab_condition)"},
            is_stacked=True,
        ),
    ]


def _create_event_panels():
    return [
        create_problem_timeline("{{model}} {{cause}}", width=16),
        create_time_series(
            "Records lost",
            "Records that were deleted before a worker read them. Each loss is shown for an hour.",
            "short",
            {"{{model}} {{cause}}": build_problem_query("trimtab_open_problem_records")},
        ),
        _create_counter_panel(
            "Dead letters",
            "Records that could not be decoded. The dead-letter topic gives each record's location and the cause.",
            "dead_letters",
        ),
        _create_counter_panel(
            "Guard drops", "Events that guards could not send. Verdicts were not affected.", "guard_drops"
        ),
        _create_counter_panel(
            "Duplicates and invalid timestamps",
            "A redelivered event is counted once. A timestamp that is invalid or from a skewed clock is replaced.",
            "duplicate_predictions",
            "duplicate_labels",
            "suspect_timestamps",
        ),
        create_time_series(
            "Waiting in the join",
            "Predictions and labels that are not joined yet. Above max_pending, the join keeps only a sample.",
            "short",
            {
                f"{{{{model}}}}: {name}": f"max by (model) (trimtab_waiting_{name})"
                for name in ("predictions", "labels")
            },
        ),
        _create_counter_panel(
            "Removed from the join",
            "Unmatched events that expired after label_window, or were dropped to stay under max_pending.",
            "predictions_expired",
            "labels_expired",
            "predictions_sampled_out",
        ),
        _create_counter_panel(
            "Incomplete events",
            "Requests with no response, responses with no request, and labels that are empty or invalid for the task.",
            "requests_unmatched",
            "responses_unmatched",
            "labels_unusable",
        ),
    ]


def build_dashboard():
    return assemble_dashboard(
        "pipeline", __doc__, {"Workers": _create_worker_panels(), "Events": _create_event_panels()}
    )
