"""An unexpected error in one model's decoder."""

import pytest
from support.decoding import build_records

from trimtab.config import ModelConfig, convert_config
from trimtab.streams.decoding import decoders
from trimtab.streams.decoding.decoders import ModelDecoder, StreamDecoder


@pytest.mark.parametrize(
    ("is_failing", "skipped_offsets"),
    [
        pytest.param(lambda offsets: 2 in offsets, [2], id="one record"),
        pytest.param(lambda offsets: len(offsets) > 1, [0, 1, 2, 3], id="only in a batch"),
        pytest.param(lambda offsets: True, [0, 1, 2, 3], id="always"),
    ],
)
def test_decoder_error_skips_only_that_models_failing_records(is_failing, skipped_offsets, monkeypatch):
    extract_rows = decoders.extract_rows

    def extract_or_raise(documents, binding, model):
        if model == "broken" and is_failing([record.offset for record in documents.records]):
            raise TypeError("private@example.com")
        return extract_rows(documents, binding, model)

    monkeypatch.setattr(decoders, "extract_rows", extract_or_raise)
    config = convert_config({"predictions": {"topic": "t"}}, ModelConfig)
    model_decoders = [
        ModelDecoder(model, config.build_bindings(), config.build_naming([])) for model in ("broken", "healthy")
    ]
    decoder = StreamDecoder(model_decoders, None)
    invalid_records = decoder.add_records("t", build_records(*[{"id": i, "prediction": 1.5} for i in range(4)]))

    assert [(model, record.offset, cause) for model, record, cause in invalid_records] == [
        ("broken", offset, "the decoder of broken raised TypeError") for offset in skipped_offsets
    ]
    blocks = {block.model: block for block in decoder.release_blocks(set())}
    assert (len(blocks["healthy"].predictions), blocks["healthy"].skipped) == (4, [])
    assert len(blocks["broken"].predictions or ()) == 4 - len(skipped_offsets)
    assert sum(map(len, blocks["broken"].skipped)) == len(skipped_offsets)
