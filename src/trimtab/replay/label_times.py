"""Give each label that has no usable timestamp the time of its prediction."""

import numpy as np
from duckdb import DuckDBPyConnection
from msgspec.structs import replace

from trimtab.columnar.hashing import hash_ids
from trimtab.protocol.blocks import Block
from trimtab.replay.external_sort import ExternalSorter

# If an id recurs, its last label belongs to its last prediction, and so on backwards, so no label is known too early.
# Of the versions that predicted one request, the last sets the time, so that the label joins them all.
_LABEL_TIMES_QUERY = """
WITH ranked_predictions AS (
    SELECT key, time, row_number() OVER (PARTITION BY key, version ORDER BY time DESC) AS rank
    FROM (SELECT DISTINCT * FROM prediction_keys)
), request_times AS (
    SELECT key, rank, max(time) AS time FROM ranked_predictions GROUP BY key, rank
), ranked_labels AS (
    SELECT rowid AS row_index, key, row_number() OVER (PARTITION BY key ORDER BY rowid DESC) AS rank FROM label_keys
)
SELECT coalesce(time, 'NaN') AS time FROM ranked_labels ASOF LEFT JOIN request_times USING (key, rank)
ORDER BY row_index
"""


def assign_label_times(database: DuckDBPyConnection, sorter: ExternalSorter, model: str) -> int:
    """Replace the times of the sorter's labels. Removes those that match no prediction, and returns their count."""
    database.execute("CREATE TABLE prediction_keys (key UBIGINT, version BIGINT, time DOUBLE)")
    database.execute("CREATE TABLE label_keys (key UBIGINT)")
    version_codes: dict[str, int] = {}
    for predictions in sorter.read_tables("predictions", "responses"):
        versions = np.full(len(predictions), -1.0)
        if predictions.version is not None:
            versions = predictions.version.map_categories(
                lambda name: version_codes.setdefault(name, len(version_codes)), -1
            )
        database.register("batch", {"key": hash_ids(predictions.ids), "version": versions, "time": predictions.time})
        database.execute("INSERT INTO prediction_keys FROM batch")
    for labels in sorter.read_tables("labels"):
        database.register("batch", {"key": hash_ids(labels.ids)})
        database.execute("INSERT INTO label_keys FROM batch")
    times, start = np.asarray(database.sql(_LABEL_TIMES_QUERY).fetchnumpy()["time"]), 0
    for labels in sorter.pop_tables("labels"):
        timed_labels = replace(labels, time=times[start : (start := start + len(labels))])
        if matched_labels := timed_labels[~np.isnan(timed_labels.time)]:
            sorter.add_block(Block(format=1, model=model, labels=matched_labels))
    return int(np.isnan(times).sum())
