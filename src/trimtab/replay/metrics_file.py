"""Write metrics.csv."""

import csv
from typing import TextIO

from msgspec.structs import astuple

from trimtab.calibration.context import ModelContext
from trimtab.files.csv_export import escape_formula
from trimtab.quality.metrics.records import MetricRecord, build_records
from trimtab.quality.metrics.window import MetricWindow
from trimtab.streams.clock import format_timestamp


class MetricsWriter:
    """Writes each window as the monitor releases it, so that memory does not grow with the number of windows."""

    def __init__(self, file: TextIO) -> None:
        self._writer = csv.writer(file, lineterminator="\n")
        self._writer.writerow(MetricRecord.__struct_fields__)

    def write_windows(self, context: ModelContext | None, windows: list[MetricWindow]) -> None:
        """Without `context` the task is unknown, so `windows` have no metrics."""
        if not context:
            return
        for window in windows:
            times = format_timestamp(window.start), format_timestamp(window.end)
            for record in build_records(context, window):
                index, _, _, version_name, slice_name, *other_cells = astuple(record)
                names = escape_formula(version_name), escape_formula(slice_name)
                self._writer.writerow([index, *times, *names, *other_cells])
