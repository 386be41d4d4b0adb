"""`labels.values`."""

import pytest
from support.decoding import build_records, decode_records, get_column_values

from trimtab.columnar.column import Column
from trimtab.errors import ConfigError
from trimtab.streams.decoding.label_values import translate_reference_labels


def test_each_topic_has_its_own_spelling():
    sources = [
        {"topic": "disputes", "values": {"chargeback": "fraud", "1": "fraud", "pending": ""}},
        {"topic": "reviews", "values": {"1": "ok"}},
    ]
    disputes = [{"id": index, "label": label} for index, label in enumerate(["ChargeBack", 1.0, "pending", "ok"])]
    records = build_records(*disputes, topic="disputes") + build_records({"id": 9, "label": 1}, topic="reviews")
    decoded = decode_records(records, {"predictions": {"topic": "t"}, "labels": sources})
    assert decoded.get_labels_by_id() == {"0": "fraud", "1": "fraud", "2": None, "3": "ok", "9": "ok"}


@pytest.mark.parametrize(
    ("label_values", "labels", "expected"),
    [
        ({"chargeback": "fraud", "settled": "ok"}, ["chargeback", "fraud", "settled"], ["fraud", "fraud", "ok"]),
        ({"0": 1, "1": 0}, [0, 1], [0, 1]),
    ],
)
def test_reference_may_use_either_spelling(label_values, labels, expected):
    assert get_column_values(translate_reference_labels(Column.from_values(labels), label_values)) == expected


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"labels": {"values": {"A": "x", "a": "y"}}}, "differ only in letter case"),
        ({"predictions": {"values": {"a": "y"}}}, "Set labels.values"),
    ],
)
def test_invalid_values_are_refused(table, message):
    with pytest.raises(ConfigError, match=message):
        decode_records([], table)
