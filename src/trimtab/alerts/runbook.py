"""What to do about each alert. `status`, notifications, the report, docs/runbook.md and Grafana show these entries."""

import msgspec


class RunbookEntry(msgspec.Struct, frozen=True):
    """The meaning of one kind of alert, and the steps to take. In a step, `MODEL` stands for the model's name."""

    title: str
    description: str
    steps: tuple[str, ...]

    def format_steps(self, model: str) -> list[str]:
        return [step.replace("MODEL", model) for step in self.steps]


RUNBOOK_ENTRIES = frozendict(
    retrain=RunbookEntry(
        "The model needs retraining",
        "Labels show far more errors than the reference predicts for these inputs, overall or for a class.",
        (
            "Find out what changed for the inputs that have the errors. If a feature or the labels are faulty, fix "
            "their source and do not retrain.",
            "Check that the fallback can handle its load. If the risk is above `max_risk` and the fallback has spare "
            "capacity, raise `max_rejection`.",
            "Retrain on data from after the degradation began, and serve the result as a new version. The alert then "
            "resolves automatically.",
        ),
    ),
    performance=RunbookEntry(
        "Too many predictions are bad",
        "There are too many errors in a new version, in one slice, for an objective, or because a feature is broken. "
        "At `info`, the inputs have become harder, or labels have not confirmed an estimate yet.",
        (
            "If the version has had too many bad predictions since its release, roll it back. If the previous version "
            "also has too many, retrain again.",
            "If a feature is broken, fix its source.",
            "If only one slice is affected, check its inputs. Then retrain with more rows from that slice.",
            "If an objective is not met, check whether the inputs have changed. Retrain, or agree on another limit.",
        ),
    ),
    data_quality=RunbookEntry(
        "A feature is broken",
        "A feature is missing, has a different type, has become constant, is far outside its range, or is new.",
        (
            "Find the release or job that changed this feature when the alert began. Fix it or roll it back.",
            "Check the share of bad predictions. If it has not risen, the model depends little on this feature, and "
            "the fix is less urgent.",
            "If the change is intended, run `trimtab reference accept MODEL`.",
        ),
    ),
    importance_drift=RunbookEntry(
        "Feature importance has changed",
        "The predictions depend on different features than before.",
        (
            "Check whether a new model was released without a new `model_version`.",
            "Check whether the columns of the features in the alert were swapped.",
            "If the change is intended, run `trimtab reference accept MODEL`.",
        ),
    ),
    decision_rate=RunbookEntry(
        "The model's decisions have changed",
        "The shares of the model's decisions have changed sharply, the model often returns no answer, or the fallback "
        "is almost never used. At `info`, the rejection rate is far from its target.",
        (
            "Check that the systems that act on the decisions can handle the new shares.",
            "Look for a release at the same time, a feature that drifted, or errors in the model's server.",
            "If the change is intended, run `trimtab reference accept MODEL`.",
        ),
    ),
    target_conflict=RunbookEntry(
        "The rejection and risk settings conflict",
        "`target_rejection`, `max_risk` and `max_rejection` cannot all be met. At `warning`, the rejection rate has "
        "reached `max_rejection`, so predictions that should be rejected are being served.",
        (
            "If the fallback has spare capacity, raise `max_rejection` and run `trimtab config apply`.",
            "If the inputs are new and you know that the model handles them well, run "
            "`trimtab reference accept MODEL`.",
            "Otherwise retrain the model, or roll it back.",
        ),
    ),
    coverage=RunbookEntry(
        "Coverage is too low",
        "Labels keep falling outside their intervals or class sets about twice as often as they should.",
        (
            "Inform the people who use the intervals or class sets.",
            "If the policy is pinned, run `trimtab policy unpin MODEL`. Otherwise the intervals or class sets grow "
            "automatically as labels arrive.",
        ),
    ),
    labels_missing=RunbookEntry(
        "Labels are missing",
        "Predictions arrive, but no labels are joined to them. Degradation cannot be detected, and the policy is "
        "becoming out of date.",
        (
            "If labels have stopped or have never arrived, check the job that produces them.",
            "If labels arrive but do not match, compare the shapes of the two ids in the alert. If they are only "
            "late, raise `label_window`.",
        ),
    ),
    no_traffic=RunbookEntry(
        "Predictions have stopped",
        "The time since the last prediction is longer than this model's usual gaps in traffic.",
        (
            "Check that the service is running and receives requests.",
            "If it does, check its connection to Kafka with `guard.stats()`, and look for dead letters.",
            "If gaps of this length are normal, set `max_silence`.",
        ),
    ),
    telemetry=RunbookEntry(
        "Monitoring is incomplete",
        "trimtab has lost or discarded data, or cannot see or protect part of the model's traffic. Its figures may "
        "miss a degradation. A one-off loss resolves after an hour.",
        (
            "Run `trimtab status MODEL`, which lists each open problem.",
            "If Kafka deleted unread records, raise that topic's retention above the longest outage of the workers.",
            "For dead letters, read their `cause` in the dead-letter topic, and fix the producer or the mapping.",
            "For guard drops or a stale policy, read `guard.stats()` and the service's log. Check that the service can "
            "reach Kafka, and upgrade a guard that refuses policies.",
            "For any other cause, follow the alert's summary and read the workers' log.",
        ),
    ),
    feature_drift=RunbookEntry(
        "Features have drifted",
        "The distribution of the inputs differs from the reference. This alone is not degradation, so nobody is paged.",
        (
            "No action is needed unless the share of bad predictions rises.",
            "If the new inputs are normal from now on, run `trimtab reference accept MODEL`.",
        ),
    ),
    prediction_drift=RunbookEntry(
        "Predictions have drifted",
        "The distribution of the predictions differs from the reference. Nobody is paged.",
        (
            "Look for a feature that drifted at the same time. No action is needed unless the share of bad "
            "predictions rises.",
        ),
    ),
)


def get_entry(kind: str) -> RunbookEntry:
    """Return the entry for an alert kind, or a generic one for a kind that a later release introduced."""
    return RUNBOOK_ENTRIES.get(kind) or RunbookEntry(
        kind,
        "A later release of trimtab raised this alert.",
        (f"Look up `{kind}` in the runbook of the release that the workers run.",),
    )
