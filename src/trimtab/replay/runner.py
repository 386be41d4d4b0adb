"""Run a monitor over a source's events in time order, and write the output files."""

from collections.abc import Callable
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryFile

import msgspec
from msgspec.structs import replace

from trimtab.errors import InputError
from trimtab.estimators.tasks import TASKS, Task
from trimtab.files.database import open_database
from trimtab.files.probability_columns import FileContext
from trimtab.files.reference import build_file_context, read_reference
from trimtab.monitor import Monitor
from trimtab.monitor.intake import release_held_rows
from trimtab.protocol.naming import apply_naming
from trimtab.replay.decisions import DecisionWriter
from trimtab.replay.metrics_file import MetricsWriter
from trimtab.replay.source import ReplaySource
from trimtab.report.page import write_report
from trimtab.report.recorder import ReportRecorder
from trimtab.settings import Settings
from trimtab.status import ModelStatus

_TASK_INFERENCE_ROW_COUNT = 1_000  # The replay fails if the task is still unknown after this many numbers.


def run_replay(
    model: str,
    settings: Settings,
    source: ReplaySource,
    output_directory: Path,
    report_progress: Callable[[int, int], None] = lambda *_: None,
) -> ModelStatus:
    """Write the files that docs/replay.md lists, and return the final status.

    `report_progress` is called after each block, with the number of events processed and the total number.
    """
    monitor, recorder = Monitor(model, settings, always_shadow=True), ReportRecorder()
    file_context = FileContext()
    if source.reference_path:
        predictions, labels = read_reference(source.reference_path, settings, source.bindings)
        file_context = build_file_context(predictions, labels)
        monitor.set_reference(predictions, labels)
        apply_naming(predictions, monitor.get_naming())  # Excluded features must not reach the report.
        recorder.adopt_types(monitor.state.schema)
        recorder.set_reference(predictions, labels, monitor.get_policy())
        del predictions, labels  # They may be large, and the monitor and the recorder have kept their samples.
    # metrics.csv starts as a temporary file, so that a replay that fails leaves the output directory unchanged.
    with open_database() as database, TemporaryFile("w+", encoding="utf-8", newline="") as metrics_file:
        decision_writer, metrics_writer = (
            DecisionWriter(database, settings.quantile_levels),
            MetricsWriter(metrics_file),
        )
        for batch in source.read_blocks(model, settings, monitor.get_naming(), file_context):
            output = monitor.process_block(batch.block)
            if monitor.state.task_inference.predictions.number_count >= _TASK_INFERENCE_ROW_COUNT:
                _require_task(monitor, source)
            decision_writer.add_decisions(output.decisions, monitor.state.schema.classes)
            metrics_writer.write_windows(monitor.state.get_context(), output.metric_windows)
            recorder.metric_history.add_windows(monitor.state.get_context(), output.metric_windows)
            recorder.adopt_types(monitor.state.schema)
            recorder.add_block(batch.block, output, monitor.state.schema.classes)
            report_progress(batch.read_event_count, batch.total_event_count)
        release_held_rows(monitor.state)
        recorder.adopt_types(monitor.state.schema)
        if (inference := monitor.state.task_inference).awaits_labels and inference.score_evidence.by_label:
            raise InputError(f"{source}: {inference.describe_unknown_task(settings)}")
        task = _require_task(monitor, source)
        output_directory.mkdir(parents=True, exist_ok=True)
        decision_writer.write_csv(output_directory / "decisions.csv", task.prediction_set)
        status = monitor.get_status()
        status = replace(status, notes=[*source.notes, *status.notes])
        last_windows = monitor.release_metric_windows()
        metrics_writer.write_windows(monitor.state.get_context(), last_windows)
        recorder.metric_history.add_windows(monitor.state.get_context(), last_windows)
        metrics_file.seek(0)
        with (output_directory / "metrics.csv").open("w", encoding="utf-8", newline="") as output_file:
            copyfileobj(metrics_file, output_file)
    report_data = recorder.build_report_data(monitor.state)
    (output_directory / "alerts.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(report_data.alerts))
    (output_directory / "status.json").write_bytes(msgspec.json.format(msgspec.json.encode(status)))
    if policy := monitor.get_policy():
        (output_directory / "policy.json").write_bytes(msgspec.json.encode(policy))
    else:
        (output_directory / "policy.json").unlink(missing_ok=True)
    write_report(output_directory / "report.html", report_data, status, Path(str(source)).name)
    return status


def _require_task(monitor: Monitor, source: ReplaySource) -> Task:
    """Return the configured or inferred task. Raises InputError if it is unknown."""
    inference = monitor.state.task_inference
    if inference.task_name:
        return TASKS[inference.task_name]
    if inference.predictions.number_count:
        raise InputError(inference.describe_unknown_task(monitor.state.settings))
    raise InputError(f"{source}: the predictions are empty.")
