import msgspec
import pytest
from msgspec.structs import replace
from support import traffic

from trimtab.guard.subscription import PolicySubscription
from trimtab.protocol.open_alerts import OpenAlert, OpenAlerts
from trimtab.protocol.topics import build_record_key


def build_records(bundle, policy_version, model="m"):
    return [
        (build_record_key(model, "estimator"), msgspec.json.encode(bundle.estimator)),
        (build_record_key(model, "policy"), msgspec.json.encode(replace(bundle.policy, version=policy_version))),
    ]


def build_bundle(reference_row_count):
    reference = traffic.make_reference(row_count=reference_row_count)
    return traffic.MonitorHarness.from_reference(reference).monitor.get_policy()


def test_a_policy_from_an_earlier_fencing_epoch_is_ignored():
    old_bundle, new_bundle = build_bundle(500), build_bundle(600)
    subscription = PolicySubscription("m", "")
    subscription.read_records(build_records(old_bundle, 1_000_005))
    subscription.read_records(build_records(new_bundle, 2_000_000))
    subscription.read_records(build_records(old_bundle, 1_000_006))
    bundle = subscription.take_bundle()
    assert (bundle.policy.version, bundle.estimator) == (2_000_000, new_bundle.estimator)

    subscription.confirm_bundle(bundle)
    subscription.read_records(build_records(old_bundle, 1_000_007))
    subscription.read_records(build_records(old_bundle, 9_000_000, model="other"))
    assert subscription.take_bundle() is None
    subscription.read_records(build_records(old_bundle, 2_000_001))
    assert subscription.take_bundle().policy.version == 2_000_001


@pytest.mark.parametrize(("epoch", "is_applied"), [(1, False), (2, True), (3, True)])
def test_alerts_from_an_earlier_fencing_epoch_are_ignored(epoch, is_applied):
    alert = OpenAlert(
        id="a",
        kind="retrain",
        severity="critical",
        model_version=None,
        since="2026-01-01T00:00:00Z",
        summary="Errors have risen.",
        features=("load",),
    )
    no_alerts, one_alert = OpenAlerts(format=1, epoch=2), OpenAlerts(format=1, epoch=epoch, alerts=(alert,))
    subscription, key = PolicySubscription("m", ""), build_record_key("m", "alerts")
    subscription.read_records((key, msgspec.json.encode(alerts)) for alerts in (no_alerts, one_alert))
    assert subscription.alerts == (one_alert if is_applied else no_alerts)
