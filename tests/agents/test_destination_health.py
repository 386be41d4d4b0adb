from types import SimpleNamespace

from trimtab.agents.destination_health import DestinationHealth
from trimtab.agents.problem_reporter import ProblemReporter
from trimtab.monitor import Monitor
from trimtab.outputs.notifiers.http_delivery import DeliveryFailure
from trimtab.outputs.snapshots import DestinationSnapshot
from trimtab.protocol.blocks import decode_block
from trimtab.settings import Settings

INCIDENTS = [SimpleNamespace(model="eta", id="incident-1", state="firing", severity="critical")]
UNAVAILABLE = DeliveryFailure("answered with status 503")


def create_destination():
    """Return a DestinationHealth, and a function that returns the model's status after its reports."""
    reporter, monitor = ProblemReporter(), Monitor("eta", Settings())

    def get_status():
        for message in reporter.take_messages("blocks", now=0.0):
            monitor.process_block(decode_block(message.value))
        return monitor.get_status()

    return DestinationHealth(["slack"], reporter), get_status


def test_only_a_lasting_failure_is_a_problem_until_a_delivery_or_a_new_configuration():
    health, get_status = create_destination()
    for now, failure in ((0, UNAVAILABLE), (9, UNAVAILABLE), (10, None), (20, UNAVAILABLE)):
        health.record_delivery("slack", INCIDENTS, failure, now)
        assert not get_status().problems
    health.record_delivery("slack", INCIDENTS, UNAVAILABLE, 30)
    (alert,) = get_status().alerts
    assert (alert.kind, alert.summary[:46]) == ("telemetry", "The destination slack answered with status 503")
    assert health.snapshots["slack"] == DestinationSnapshot(is_retrying=True, failure_count=4)
    health.record_delivery("slack", INCIDENTS, None, 31)
    assert not get_status().alerts
    health.record_delivery("slack", INCIDENTS, UNAVAILABLE._replace(retry_after_seconds=600), 40)
    assert get_status().alerts
    health.close()
    assert not get_status().alerts


def test_a_dropped_notification_is_one_loss_that_outlasts_the_next_delivery():
    health, get_status = create_destination()
    refusal = DeliveryFailure("answered with status 410", is_permanent=True)
    for now, failure in enumerate([refusal, refusal, None]):
        health.record_delivery("slack", INCIDENTS, failure, now)
    status = get_status()
    assert ([(problem.cause, problem.subject) for problem in status.problems], status.losses) == (
        [("destination", "slack")],
        1,
    )
    assert health.snapshots["slack"] == DestinationSnapshot(failure_count=2, dropped_count=2)
