"""A log whose model can be retrained, and the policies that decide when. docs/retraining.md describes the method."""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
lazy from river.drift import ADWIN

from benchmarks.common import read_log_tables
from trimtab import Loop

TRAINING_ROW_COUNT = 5_000
STEP_ROW_COUNT = 50  # A policy is asked for a decision after each step.
_PREDICTION_BATCH_ROW_COUNT = 2_000  # Saves time only: predicting all later rows at each retrain gives the same result.
_NON_FEATURE_COLUMNS = ("id", "timestamp", "prediction", "label", "label_time")


class RetrainableLog:
    """The reference's rows followed by the live rows, with the output of the version that serves each of them."""

    def __init__(self, directory):
        self.reference_path = directory / "reference.csv.gz"
        reference, live, labels = read_log_tables(directory)
        live = live.merge(labels.rename(columns={"timestamp": "label_time"}), on="id")
        rows = pd.concat([reference.assign(label_time=-np.inf), live], ignore_index=True)
        probability_columns = [f"p_{name}" for name in sorted(rows.label.unique()) if f"p_{name}" in rows]
        features = rows.drop(columns=[*_NON_FEATURE_COLUMNS, *probability_columns])
        self.features = features.astype(dict.fromkeys(features.select_dtypes(exclude="number"), "category"))
        self.classes = [name.removeprefix("p_") for name in probability_columns]  # Empty for regression.
        self.ids, self.labels = rows.id.to_numpy(), rows.label.to_numpy()
        self.times, self.label_times = rows.timestamp.to_numpy(), rows.label_time.to_numpy()
        self.predictions = rows.prediction.to_numpy(copy=True)
        self.probabilities = rows[probability_columns].to_numpy(copy=True)
        self.first_live_index = len(reference)
        self.retrain_indices = []  # The first row of each new version.
        self._model, self._predicted_row_count = None, len(rows)

    def compute_errors(self, indices):
        """Return the absolute errors or the zero-one losses of the rows at `indices`."""
        predictions, labels = self.predictions[indices], self.labels[indices]
        return (predictions != labels).astype(float) if self.classes else np.abs(predictions - labels)

    def retrain_model(self, next_index):
        """Fit the latest rows whose labels are known before row `next_index`, and serve the model from that row on."""
        is_known = self.label_times[:next_index] <= self.times[next_index - 1]
        indices = np.flatnonzero(is_known)[-TRAINING_ROW_COUNT:]
        model_class = HistGradientBoostingClassifier if self.classes else HistGradientBoostingRegressor
        self._model = model_class(random_state=0).fit(self.features.iloc[indices], self.labels[indices])
        self._predicted_row_count = next_index
        self.retrain_indices.append(next_index)

    def iterate_steps(self):
        """Yield the row indices of each step's requests, and those of the labels that arrive during it, in order.

        The last step is served but not yielded, because no request follows it.
        """
        label_order = self.label_times.argsort(kind="stable")
        sorted_label_times, label_start = self.label_times[label_order], self.first_live_index
        for stop in range(self.first_live_index + STEP_ROW_COUNT, len(self.ids), STEP_ROW_COUNT):
            self._predict_until(stop)
            label_stop = sorted_label_times.searchsorted(self.times[stop - 1], side="right")
            yield range(stop - STEP_ROW_COUNT, stop), label_order[label_start:label_stop]
            label_start = label_stop
        self._predict_until(len(self.ids))

    def _predict_until(self, stop):
        if stop <= self._predicted_row_count:
            return
        batch = slice(self._predicted_row_count, stop + _PREDICTION_BATCH_ROW_COUNT)
        if self.classes:
            self.probabilities[batch] = self._model.predict_proba(self.features[batch])
            self.predictions[batch] = self._model.classes_[self.probabilities[batch].argmax(axis=1)]
        else:
            self.predictions[batch] = self._model.predict(self.features[batch])
        self._predicted_row_count = batch.stop


def retrain_by_calendar(log, retrain_count):
    """Divide the log's duration into `retrain_count + 1` equal periods, and retrain between them."""
    due_times = np.linspace(log.times[log.first_live_index], log.times[-1], retrain_count + 2)[1:-1]
    for requests, _ in log.iterate_steps():
        if (is_due := due_times <= log.times[requests[-1]]).any():
            log.retrain_model(requests.stop)
            due_times = due_times[~is_due]


def retrain_on_adwin_alarms(log):
    """Retrain when ADWIN detects a rise in the serving version's errors. It reads the reference's errors first."""
    reference_errors = log.compute_errors(slice(log.first_live_index))
    error_scale = 1.0 if log.classes else reference_errors.mean()  # ADWIN's bound assumes values of the order of 1.
    detector, first_index = ADWIN(), 0

    def detect_rise(errors):
        has_risen = False
        for error in (errors / error_scale).tolist():
            previous_mean = detector.estimation
            detector.update(error)
            has_risen |= detector.drift_detected and detector.estimation > previous_mean
        return has_risen

    detect_rise(reference_errors)
    for requests, label_indices in log.iterate_steps():
        if detect_rise(log.compute_errors(label_indices[label_indices >= first_index])):
            log.retrain_model(requests.stop)
            detector, first_index = ADWIN(), requests.stop


def retrain_on_triggers(log):
    """Serve the log through a `Loop` with the default settings, and retrain on each of its triggers."""
    now, triggers = log.times[log.first_live_index], []
    with Loop("model", reference=log.reference_path, clock=lambda: now, on_retrain=triggers.append) as loop:
        guard, features = loop.guard(1), log.features.to_dict("records")
        for requests, label_indices in log.iterate_steps():
            for index in requests:
                now = log.times[index]
                probabilities = dict(zip(log.classes, log.probabilities[index], strict=True)) or None
                guard.check(log.ids[index], features[index], log.predictions[index], probabilities=probabilities)
            for index in label_indices:
                now = log.label_times[index]
                guard.label(log.ids[index], log.labels[index])
            now = log.times[requests[-1]]
            loop.step()
            if triggers:
                triggers.clear()
                log.retrain_model(requests.stop)
                guard = loop.guard(len(log.retrain_indices) + 1)
