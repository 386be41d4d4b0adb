"""The least that a user could write: confluent-kafka, `json.loads` and a dict join. It prints its CPU-seconds.

Usage: `python minimal_peer.py BROKER_ADDRESS ROW_COUNT PREDICTIONS_TOPIC LABELS_TOPIC`
"""

import json
import sys
import time

from confluent_kafka import Consumer


def main(broker_address, row_count, *topics):
    options = {"group.id": f"minimal-{time.time_ns()}", "auto.offset.reset": "earliest", "log_level": 0}
    consumer = Consumer({"bootstrap.servers": broker_address} | options)
    consumer.subscribe(list(topics))
    pending_events, remaining_count = {}, int(row_count)
    initial_cpu_seconds = time.process_time()
    while remaining_count:
        for message in consumer.consume(1_000, 0.1):
            event = json.loads(message.value())
            if pending_events.pop(event["id"], None) is None:
                pending_events[event["id"]] = event
            else:
                remaining_count -= 1
    print(time.process_time() - initial_cpu_seconds)
    consumer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
