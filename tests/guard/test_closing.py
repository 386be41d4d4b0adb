from unittest.mock import Mock

import pytest
from kafka.errors import KafkaConnectionError

from trimtab.guard.channel import GuardChannel
from trimtab.guard.kafka_thread import KafkaThread
from trimtab.guard.subscription import PolicySubscription
from trimtab.guard.telemetry import TelemetryQueue
from trimtab.protocol.blocks import decode_block
from trimtab.protocol.policy import FeatureNaming
from trimtab.protocol.topics import READY_KEY, Topics


@pytest.mark.parametrize(("failure_count", "timeout_seconds", "expected_ids"), [(5, 60, [b"r"]), (10**9, 0.3, [])])
def test_a_closing_guard_retries_until_its_timeout(failure_count, timeout_seconds, expected_ids):
    telemetry, subscription, producer = TelemetryQueue("m", ""), PolicySubscription("m", ""), Mock()
    subscription.read_records([(READY_KEY, b"")])
    telemetry.put_event(telemetry.labels, ("r", 1.0, 2.0), capacity=10)

    class UnreliableThread(KafkaThread):
        attempt_count = 0

        def _connect_clients(self):
            self.attempt_count += 1
            if self.attempt_count <= failure_count:
                raise KafkaConnectionError
            self._producer, self._consumer = producer, Mock(**{"poll.return_value": {}})

    channel = GuardChannel(telemetry, subscription, refresh_policy=lambda: FeatureNaming(1))
    thread = UnreliableThread({}, Topics.from_prefix("t"), channel)
    thread.start()
    thread.close(timeout_seconds)
    thread.join(60)
    assert not thread.is_alive()
    assert [decode_block(call.args[1]).labels.ids.item() for call in producer.send.call_args_list] == expected_ids
    assert telemetry.dropped_count == 1 - len(expected_ids)
