"""False alerts in 10 million stationary labeled rows of 100 features, with default settings. None should page."""

from collections import Counter

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from support import traffic

from benchmarks.common import START_TIMESTAMP, print_header, print_row
from trimtab.protocol.blocks import Block

ROW_COUNT = 10_000_000
REFERENCE_ROW_COUNT = 8_000
CHUNK_ROW_COUNT = 20_000
ROWS_PER_SECOND = 500
LABEL_DELAY_SECONDS = 5.0
AUTOCORRELATIONS = np.repeat([0.5, 0.9, 0.99, 0.999], 5)  # Of the 20 AR(1) features.


def continue_ar1_series(rng, autocorrelation, last_value):
    """Return the next chunk of an AR(1) series with unit variance."""
    noise, initial_state = rng.normal(size=CHUNK_ROW_COUNT), [autocorrelation * last_value]
    return lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], noise, zi=initial_state)[0]


def generate_chunks(rng):
    """Yield frames with 20 features of each type: normal, AR(1), heavy-tailed, skewed or sparse, and categorical."""
    last_values = rng.normal(size=len(AUTOCORRELATIONS))
    for start in range(0, ROW_COUNT + CHUNK_ROW_COUNT, CHUNK_ROW_COUNT):
        ar1_columns = [
            continue_ar1_series(rng, autocorrelation, last_value)
            for autocorrelation, last_value in zip(AUTOCORRELATIONS, last_values, strict=True)
        ]
        last_values = [column[-1] for column in ar1_columns]
        numeric_columns = [
            rng.normal(size=(CHUNK_ROW_COUNT, 20)),
            *ar1_columns,
            rng.standard_t(np.linspace(1, 4, 20), (CHUNK_ROW_COUNT, 20)),
            rng.lognormal(0, 2, (CHUNK_ROW_COUNT, 10)),
            np.where(rng.random((CHUNK_ROW_COUNT, 10)) < 0.1, np.nan, rng.poisson(0.5, (CHUNK_ROW_COUNT, 10))),
        ]
        numeric = pd.DataFrame(np.column_stack(numeric_columns)).add_prefix("x")
        category_indices = rng.zipf(1.8, (CHUNK_ROW_COUNT, 20)).clip(max=12) - 1
        categorical = pd.DataFrame(np.array(list("abcdefghijkl"), object)[category_indices]).add_prefix("w")
        predictions = 3 * numeric.x0 + 2 * numeric.x25 + numeric.x30 + np.tanh(numeric.x40) + (categorical.w0 == "a")
        labels = predictions + rng.standard_t(3, CHUNK_ROW_COUNT) * np.exp(0.4 * numeric.x1)
        ids = np.arange(start, start + CHUNK_ROW_COUNT)
        timestamps = START_TIMESTAMP + ids / ROWS_PER_SECOND
        event_fields = pd.DataFrame({"id": ids, "timestamp": timestamps, "prediction": predictions, "label": labels})
        yield pd.concat([numeric, categorical, event_fields], axis=1)


def main():
    chunks = generate_chunks(np.random.default_rng(0))
    harness, pending_labels = traffic.MonitorHarness.from_reference(next(chunks)[:REFERENCE_ROW_COUNT]), None
    for chunk in chunks:
        pending_labels = pd.concat([pending_labels, chunk[["id", "timestamp", "label"]]])
        is_due = pending_labels.timestamp + LABEL_DELAY_SECONDS <= chunk.timestamp.iloc[-1]
        labels = traffic.build_labels(pending_labels[is_due], LABEL_DELAY_SECONDS)
        harness.record_output(harness.monitor.process_block(Block(1, "m", traffic.build_predictions(chunk), labels)))
        pending_labels = pending_labels[~is_due]
        harness.policies.clear()
    status, paging_alerts = harness.monitor.get_status(), harness.get_paging_alerts()
    info_counts = Counter(alert.kind for alert in harness.get_alerts() if alert.severity == "info")
    print_header("Rows", "Rejected", "Coverage", "Warning or critical", "Info")
    print_row(
        f"{status.predictions:,}",
        f"{status.rejection_rate:.4f}",
        f"{status.coverage:.4f}",
        len(paging_alerts),
        dict(info_counts),
    )
    for alert in paging_alerts[:10]:
        print(alert.time, alert.kind, alert.summary)
