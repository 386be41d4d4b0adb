"""The contract of every format, tested on the same rows from each real producer's serializer."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from producers.messages import FEATURE_NAMES, LABEL_DELAY_MS, MESSAGE_BUILDERS
from support.decoding import decode_records, json_values

from trimtab.monitor import Monitor
from trimtab.settings import Settings
from trimtab.streams.formats import FORMATS


def test_every_format_has_a_message_builder():
    assert set(FORMATS) - set(MESSAGE_BUILDERS) == {"json"}  # Its builders are "plain" and "nested".


@pytest.mark.parametrize("format_name", MESSAGE_BUILDERS)
def test_decoded_rows_equal_source_rows(format_name, get_messages, source_rows, shared_registry):
    result = decode_records(*get_messages(format_name), registry_url=shared_registry.url)
    assert not result.dead_letter_causes
    expected_rows = {row["id"]: row for row in source_rows[["id", "prediction", *FEATURE_NAMES]].to_dict("records")}
    assert {row["id"]: row for row in result.get_prediction_rows()} == expected_rows
    assert result.get_labels_by_id() == dict(zip(source_rows.id, source_rows.label, strict=True))
    for table, delay_ms in ((result.predictions, 0), (result.labels, LABEL_DELAY_MS)):
        timestamps_ms = source_rows.set_index("id").timestamp_ms[np.strings.decode(table.ids)]
        np.testing.assert_allclose(table.time, (timestamps_ms + delay_ms) / 1e3, rtol=0, atol=1e-4)


def iter_json_locations(value):
    """Yield (container, key or index) for every value nested in `value`."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from iter_json_locations(value[key])


def corrupt_message(message, draw):
    """Return a copy with random data in place of its key and value, one header, one JSON value, or a few bytes."""
    value, mutation = message.value, draw(st.integers(0, 5))
    if mutation == 0:
        return replace(message, value=draw(st.binary(max_size=20)), key=draw(st.none() | st.binary(max_size=6)))
    if mutation == 1 and message.headers:
        name, _ = draw(st.sampled_from(message.headers))
        return replace(message, headers=[(name, draw(st.none() | st.binary(max_size=20))), *message.headers])
    if mutation > 2 and b"{" in value[:6]:
        json_start = value.index(b"{")  # After any schema id.
        body = json.loads(value[json_start:])
        container, key = draw(st.sampled_from(list(iter_json_locations(body))))
        container[key] = draw(json_values)
        return replace(message, value=value[:json_start] + json.dumps(body).encode())
    start = draw(st.integers(0, len(value)))
    inserted_bytes, removed_byte_count = draw(st.binary(max_size=6)), draw(st.integers(0, 6))
    return replace(message, value=value[:start] + inserted_bytes + value[start + removed_byte_count :])


@pytest.mark.parametrize("format_name", MESSAGE_BUILDERS)
def test_corrupt_records_do_not_affect_valid_records(format_name, get_messages, shared_registry):
    messages, model_table = get_messages(format_name)
    valid_messages = messages[-60:]
    first_label_ms = messages[0].timestamp + LABEL_DELAY_MS
    messages_to_corrupt = messages[:8] + [message for message in messages if message.timestamp == first_label_ms]
    expected_labels = decode_records(valid_messages, model_table, shared_registry.url).get_labels_by_id()

    @settings(max_examples=25)
    @given(st.data())
    def check_corruption(data):
        corrupt_messages = [corrupt_message(message, data.draw) for message in messages_to_corrupt]
        result = decode_records([*corrupt_messages, *valid_messages], model_table, shared_registry.url)
        assert expected_labels.items() <= result.get_labels_by_id().items()
        assert all(cause.kind for cause in result.dead_letter_causes)
        monitor = Monitor("eta", Settings())
        for block in result.blocks:
            monitor.process_block(block)
        assert monitor.get_status().dead_letters == len(result.dead_letter_causes)

    check_corruption()
