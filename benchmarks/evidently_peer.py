"""Evidently's drift report, with its defaults. It runs in a separate virtual environment.

`python evidently_peer.py REFERENCE_ROWS WINDOW_ROWS` reads CSV from standard input, and prints JSON: the end row and
the drifted columns of each window that has any.
"""

import json
import sys

import pandas as pd
from evidently import Report
from evidently.presets import DataDriftPreset


def find_drifted_columns(window, reference):
    tests = Report([DataDriftPreset()], include_tests=True).run(window, reference).dict()["tests"]
    return {test["metric_config"]["params"].get("column") for test in tests if test["status"] == "FAIL"} - {None}


def main(reference_row_count, window_row_count):
    frame, alarms = pd.read_csv(sys.stdin, float_precision="round_trip"), []
    for start in range(reference_row_count, len(frame), window_row_count):
        if columns := find_drifted_columns(frame[start : start + window_row_count], frame[:reference_row_count]):
            alarms.append((start + window_row_count, sorted(columns)))
    json.dump(alarms, sys.stdout)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
