"""A single-model checkpoint and a policy file of format 1 must load in every later release."""

from pathlib import Path

import msgspec
import pytest
from stored.fixtures import assert_restore_is_lossless
from support import traffic

from trimtab import Guard
from trimtab.agents.checkpoint import restore_partition
from trimtab.monitor import Monitor
from trimtab.settings import Settings

FIXTURE_DIRECTORY = Path(__file__).parent
ROW_COUNT = 1_200


def generate_degraded_rows(row_count, first=0):
    frame = traffic.make_regression_log(row_count, first_index=first)
    return frame.assign(label=frame.label + 30 * (frame.zone == "south"))


@pytest.mark.parametrize("path", sorted(FIXTURE_DIRECTORY.glob("checkpoint-*.msgpack")), ids=lambda path: path.stem)
def test_checkpoint_is_restored_without_loss_and_keeps_learning(path):
    records, _ = msgspec.msgpack.decode(path.read_bytes())
    assert_restore_is_lossless(records, "m")
    loop = traffic.MonitorHarness(Monitor("m", Settings(), restore_partition(records)[2]["m"].state))
    status = loop.monitor.get_status()
    assert (status.predictions, status.waiting_predictions, status.incident.kind) == (ROW_COUNT, 200, "retrain")
    served = loop.run_traffic(generate_degraded_rows(600, first=ROW_COUNT))
    assert traffic.compute_rejection_rate(served[served.zone == "south"]) > 0.6
    assert not loop.retrains


@pytest.mark.parametrize("path", sorted(FIXTURE_DIRECTORY.glob("policy-*.json")), ids=lambda path: path.stem)
def test_policy_file_gives_the_same_verdicts(path):
    guard = Guard.from_file(path)
    north, south = (
        guard.check(1, {"load": 0.1, "size": 100, "idle": 0, "zone": zone}, 100) for zone in ("north", "south")
    )
    assert (north.accepted, north.lower < 100 < north.upper < 115) == (True, True)
    assert south.uncertainty > 3 * north.uncertainty
