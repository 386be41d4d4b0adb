"""A join in Quix Streams, with its defaults. It runs in a separate virtual environment, and prints its CPU-seconds.

Usage: `python quix_peer.py BROKER_ADDRESS STATE_DIRECTORY ROW_COUNT PREDICTIONS_TOPIC LABELS_TOPIC`
"""

import sys
import time

from quixstreams import Application


def join_event(event, state):
    """Join the two events of one id. This is faster than `join_interval`, which keeps both sides until they expire."""
    if (other_event := state.get("other")) is None:
        state.set("other", event)
        return []
    state.delete("other")
    return [other_event | event]


def main(broker_address, state_directory, row_count, *topics):
    app = Application(
        broker_address,
        consumer_group=f"quix-{topics[0]}",
        auto_offset_reset="earliest",
        state_dir=state_directory,
        loglevel=None,
    )
    predictions, labels = (app.dataframe(app.topic(name)) for name in topics)
    remaining_count, initial_cpu_seconds = int(row_count), None

    def start_timer(_):
        nonlocal initial_cpu_seconds
        initial_cpu_seconds = initial_cpu_seconds or time.process_time()

    def count_output(_):
        nonlocal remaining_count
        remaining_count -= 1
        if not remaining_count:
            print(time.process_time() - initial_cpu_seconds)
            app.stop()

    # The records have no keys, so they must first be repartitioned by id.
    events = predictions.concat(labels).update(start_timer).group_by("id")
    events.apply(join_event, stateful=True, expand=True).update(count_output)
    app.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
