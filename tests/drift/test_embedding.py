import numpy as np
import pandas as pd
import pytest
from support.metric_windows import restore_monitor
from support.traffic import MonitorHarness, make_regression_log

from trimtab.columnar.hashing import project_vectors
from trimtab.protocol.events import EMBEDDING_NAMES


def make_embedding_log(row_count, first_index, width, shift=0.0):
    """`shift` is added to every dimension, in standard deviations. Every tenth row has no embedding."""
    vectors = np.random.default_rng(first_index).normal(shift, size=(row_count, width))
    projected = pd.DataFrame(project_vectors(vectors), columns=EMBEDDING_NAMES[:width])
    projected[::10] = np.nan
    return make_regression_log(row_count, first_index=first_index, rate=100).drop(columns="label").join(projected)


@pytest.mark.parametrize(("width", "shift"), [(32, 0.3), (384, 0.3), (8, 3.0)])
def test_moved_embedding_is_named_without_labels(width, shift):
    harness = MonitorHarness.from_reference(make_embedding_log(2_000, 10**6, width), estimator="euclidean")
    harness.run_traffic(make_embedding_log(2_000, 0, width), None)
    assert not harness.get_alerts()
    if width == 384:  # As in the checkpoint of an earlier release.
        harness.monitor.state.detectors.features.statistics.embedding = None
    harness.monitor = restore_monitor(harness.monitor)
    harness.run_traffic(make_embedding_log(800, 2_000, width, shift), None)
    [alert] = harness.get_alerts("feature_drift")
    assert [cause.feature for cause in alert.causes] == ["embedding"]
    assert "embedding[" not in alert.summary
