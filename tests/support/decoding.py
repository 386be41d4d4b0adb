"""Decodes records with a model's mapping, without a broker."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
from hypothesis import strategies as st
from producers.messages import Message

from trimtab.broker.schema_registry import RegistryConfig, SchemaRegistry
from trimtab.config import ModelConfig, convert_config
from trimtab.protocol.blocks import Block, Labels, Predictions, decode_block, encode_block
from trimtab.status import Totals
from trimtab.streams.decoding.decoders import DECODER_ERROR_KIND, ModelDecoder, StreamDecoder
from trimtab.streams.formats.format import SkipCause
from trimtab.streams.join.request_join import RequestJoin

RECORD_TIMESTAMP = 1_772_409_600  # 2026-03-02T00:00:00Z, in seconds.
json_scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.just(10**400)
json_values = st.recursive(
    json_scalars,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(max_size=2), children, max_size=3),
    max_leaves=4,
)


def build_records(*values, topic="t"):
    """Return Messages with consecutive offsets. Each value is a body, or a Message if it needs a key or headers.

    A body is encoded as JSON unless it is bytes or None.
    """
    records = [
        value if isinstance(value, Message) else Message(topic, RECORD_TIMESTAMP * 1_000, value) for value in values
    ]
    for offset, record in enumerate(records):
        record.offset = offset
        if not isinstance(record.value, bytes | None):
            record.value = json.dumps(record.value).encode()
    return records


def get_column_values(column):
    """Return each value of a Column as a category, a float or None."""
    codes = [-1] * len(column) if column.codes is None else column.codes
    return [
        column.categories[code] if code >= 0 else None if np.isnan(number) else float(number)
        for number, code in zip(column.numbers, codes, strict=True)
    ]


@dataclass
class DecodedRecords:
    """The result of `decode_records`. In `predictions`, responses are joined with their requests."""

    blocks: list[Block]
    predictions: Predictions | None
    labels: Labels | None
    dead_letter_causes: list[SkipCause]
    tombstone_count: int

    def get_prediction_rows(self):
        """Return a dict for each row, with its id, prediction, features, and probabilities as `p_CLASS`."""
        table = self.predictions
        probabilities = {f"p_{class_name}": column for class_name, column in table.probabilities.items()}
        columns = {"prediction": table.prediction, **table.features, **probabilities}
        values = {name: get_column_values(column) for name, column in columns.items()}
        return pd.DataFrame({"id": np.strings.decode(table.ids)} | values, dtype=object).to_dict("records")

    def get_labels_by_id(self):
        return dict(zip(np.strings.decode(self.labels.ids).tolist(), get_column_values(self.labels.label), strict=True))


def decode_records(records, model_table=None, registry_url=None, feature_order=(), model_name="eta", **mapping):
    """Decode `records` as a worker does, including the serialization of blocks and the request join.

    `model_table` is the model's table in trimtab.toml. Without it, predictions are on the topic "t", with `mapping`.
    """
    model = convert_config(model_table or {"predictions": {"topic": "t"} | mapping}, ModelConfig)
    model_decoder = ModelDecoder(model_name, model.build_bindings(), model.build_naming(list(feature_order)))
    registry = SchemaRegistry(RegistryConfig(url=registry_url)) if registry_url else None
    stream_decoder = StreamDecoder([model_decoder], registry)
    causes = []
    for topic in model_decoder.topics:
        if topic_records := [record for record in records if record.topic == topic]:
            causes += [cause for _, _, cause in stream_decoder.add_records(topic, topic_records)]
    assert not [cause for cause in causes if cause.kind == DECODER_ERROR_KIND], "no input should make a decoder raise"
    blocks = [
        decode_block(message) for block in stream_decoder.release_blocks(set()) for message in encode_block(block)
    ]
    request_join = RequestJoin()
    joined_blocks = [request_join.join_block(block, Totals(), 10**6) for block in blocks]
    predictions = [block.predictions for block in joined_blocks if block.predictions]
    if unmatched_responses := request_join.advance_time(1e9, Totals()):
        predictions.append(unmatched_responses)
    labels = [block.labels for block in joined_blocks if block.labels]
    return DecodedRecords(
        blocks=blocks,
        predictions=Predictions.concat(predictions) if predictions else None,
        labels=Labels.concat(labels) if labels else None,
        dead_letter_causes=causes,
        tombstone_count=sum(int(table.tombstone.sum()) for block in blocks for table in block.skipped),
    )
