"""Write decisions.csv."""

from pathlib import Path

import duckdb
import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.table import Array
from trimtab.estimators.tasks import PredictionSetKind
from trimtab.files.csv_export import FORMULA_PATTERN, SIGNED_NUMBERS_PATTERN
from trimtab.monitor.intake import Decisions
from trimtab.protocol.verdict import IS_REJECTED, Reason


class DecisionWriter:
    """Collects verdicts in a DuckDB table, since the file's columns depend on the task, which may be inferred late."""

    def __init__(self, database: duckdb.DuckDBPyConnection, quantile_levels: list[float]) -> None:
        self._database = database
        self._quantile_names = {level: f"quantile_{level}" for level in quantile_levels}
        self._class_set_codes: dict[str, int] = {}  # By the set's class names, joined with "|".
        database.execute(
            "CREATE TABLE decisions (id VARCHAR, time DOUBLE, accepted BOOLEAN, uncertainty DOUBLE, lower DOUBLE, "
            "upper DOUBLE, class_set INTEGER, reason INTEGER, policy_version BIGINT)"
        )
        for name in self._quantile_names.values():
            database.execute(f'ALTER TABLE decisions ADD COLUMN "{name}" DOUBLE')

    def add_decisions(self, batches: list[Decisions], classes: list[str]) -> None:
        """`classes` names the columns of the verdicts' class sets."""
        if not batches:
            return
        decisions = Decisions.concat(batches)
        verdicts = decisions.verdicts
        columns = {
            "id": np.array([request_id.decode(errors="replace") for request_id in decisions.ids.tolist()], object),
            "time": decisions.time,
            "accepted": ~IS_REJECTED[verdicts.reason],
            "uncertainty": verdicts.uncertainty,
            "lower": verdicts.lower,
            "upper": verdicts.upper,
            "class_set": self._encode_class_sets(verdicts.class_set, classes),
            "reason": verdicts.reason,
            "policy_version": verdicts.policy_version,
        }
        for level, name in self._quantile_names.items():
            columns[name] = (verdicts.quantiles.get(level) or Column.create_empty(len(verdicts))).numbers
        self._database.register("batch", columns)
        self._database.execute("INSERT INTO decisions SELECT * FROM batch")
        self._database.unregister("batch")

    def write_csv(self, path: Path, prediction_set: PredictionSetKind) -> None:
        self._database.execute(
            "CREATE TABLE class_sets AS SELECT unnest(?::VARCHAR[]) AS classes, unnest(?::INTEGER[]) AS class_set",
            [list(self._class_set_codes), list(self._class_set_codes.values())],
        )
        match prediction_set:
            case PredictionSetKind.INTERVAL:
                prediction_set_columns = ", ".join(
                    f'"{name}"' for name in ("lower", "upper", *self._quantile_names.values())
                )
            case PredictionSetKind.CLASS_SET:
                prediction_set_columns = f"nullif({_build_formula_escape('classes')}, '') AS classes"
        self._database.sql(
            f"SELECT {_build_formula_escape('id')} AS id, accepted, uncertainty, {prediction_set_columns}, "
            f"{[str(reason) for reason in Reason]}[reason + 1] AS reason, "
            "policy_version, strftime(to_timestamp(time), '%Y-%m-%dT%H:%M:%S.%fZ') AS timestamp "
            "FROM decisions LEFT JOIN class_sets USING (class_set) ORDER BY decisions.rowid"
        ).write_csv(str(path.resolve()))

    def _encode_class_sets(self, class_sets: Array, classes: list[str]) -> Array:
        """Dictionary-encode a boolean matrix of rows by classes. Each code is -1 if the matrix has no columns."""
        if not class_sets.shape[1]:
            return np.full(len(class_sets), -1)
        packed = np.packbits(class_sets, axis=1)
        row_keys = packed.view(f"V{packed.shape[1]}").ravel()
        _, first_row_indices, set_indices = np.unique(row_keys, return_index=True, return_inverse=True)
        codes = []
        for row_index in first_row_indices.tolist():
            text = "|".join(classes[class_index] for class_index in np.flatnonzero(class_sets[row_index]).tolist())
            codes.append(self._class_set_codes.setdefault(text, len(self._class_set_codes)))
        return np.array(codes)[set_indices]


def _build_formula_escape(column: str) -> str:
    """Return SQL that prefixes an apostrophe to each value that a spreadsheet would evaluate."""
    is_formula = (
        f"regexp_matches({column}, '{FORMULA_PATTERN}') AND NOT regexp_full_match({column}, '{SIGNED_NUMBERS_PATTERN}')"
    )
    return f"CASE WHEN {is_formula} THEN '''' || {column} ELSE {column} END"
