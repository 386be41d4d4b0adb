"""Read a bounded sample of a topic, and detect its format."""

from collections import Counter

import msgspec

from trimtab.broker.range_reader import OffsetRangeReader
from trimtab.broker.schema_registry import SchemaRegistry
from trimtab.errors import RegistryError
from trimtab.streams.decoding.documents import DocumentBatch, KafkaRecord, SkippedRecord, get_headers, parse_documents
from trimtab.streams.formats import FORMATS
from trimtab.streams.formats.format import RecordSample
from trimtab.streams.formats.oip_protobuf import is_inference_message
from trimtab.streams.formats.payload import VALUE_SCHEMA_HEADER, parse_payload
from trimtab.streams.formats.registry import split_frame

INFERENCE_RECORD_COUNT = 2_000  # The sample size from which a mapping is inferred.
UNKNOWN_FRAMED_FORMAT = "framed"  # The records have a schema registry's frame, and no registry is configured.
_LOOKBACK_EXPONENTS = range(2, 12)  # An older range ends 2**exponent sample sizes before the end of its partition.
_MAX_SAMPLE_BYTES = 100_000_000
_FORMAT_DETECTION_RECORD_COUNT = 100


class TopicSample(msgspec.Struct, frozen=True):
    records: list[KafkaRecord]  # Oldest first.
    is_complete: bool  # True if the topic has no other records.


class TopicSampler:
    """Reads samples through `range_reader`, and caches them."""

    def __init__(self, range_reader: OffsetRangeReader, registry: SchemaRegistry | None) -> None:
        self.registry = registry
        self._range_reader = range_reader
        self._cache: dict[tuple[str, int, bool], TopicSample] = {}

    def sample_topic(self, topic: str, record_count: int, include_older: bool = False) -> TopicSample:
        """Return the latest `record_count` records, divided equally among the partitions.

        With `include_older`, return three times as many, plus short ranges at exponentially increasing distances from
        the end. Those may contain the predictions of labels that arrive late.
        """
        cache_key = (topic, record_count, include_older)
        if cache_key not in self._cache:
            self._cache[cache_key] = self._read_sample(topic, record_count, include_older)
        return self._cache[cache_key]

    def _read_sample(self, topic: str, record_count: int, include_older: bool) -> TopicSample:
        all_ranges = self._range_reader.get_offset_ranges([topic])
        offset_ranges = {partition: offsets for partition, offsets in all_ranges.items() if offsets}
        count_per_partition = -(-record_count // max(len(offset_ranges), 1))
        tail_length = count_per_partition * (3 if include_older else 1)
        slices = [slice(-tail_length, None)]
        for exponent in _LOOKBACK_EXPONENTS if include_older else ():
            stop = -count_per_partition * 2**exponent
            slices.append(slice(stop - count_per_partition // 4 - 1, stop))
        records: list[KafkaRecord] = []
        byte_count = 0
        for offset_slice in slices:
            sliced_ranges = {partition: offsets[offset_slice] for partition, offsets in offset_ranges.items()}
            for _, batch in self._range_reader.read_ranges(sliced_ranges):
                records += batch
                byte_count += sum(len(record.value or b"") for record in batch)
                if byte_count > _MAX_SAMPLE_BYTES:
                    return TopicSample(_sort_by_time(records), is_complete=False)
        is_complete = all(len(offsets) <= tail_length for offsets in offset_ranges.values())
        return TopicSample(_sort_by_time(records), is_complete)

    def parse_sample(
        self, topic: str, sample: TopicSample, format_name: str
    ) -> tuple[DocumentBatch, list[SkippedRecord]]:
        return parse_documents(topic, sample.records, format_name, self.registry)

    def detect_format(self, topic: str, sample: TopicSample) -> str | None:
        """Return the most common format of the latest records, or None if no record has a known format."""
        latest_records = sample.records[-_FORMAT_DETECTION_RECORD_COUNT:]
        counts = Counter(self._detect_record_format(topic, record) for record in latest_records if record.value)
        return next((format_name for format_name, _ in counts.most_common() if format_name), None)

    def _detect_record_format(self, topic: str, record: KafkaRecord) -> str | None:
        headers, value = get_headers(record), record.value or b""
        frame = split_frame(value, headers.get(VALUE_SCHEMA_HEADER))
        if frame and is_inference_message(value, headers):  # It needs no schema from the registry.
            frame = None
        if frame and not self.registry:
            return UNKNOWN_FRAMED_FORMAT
        try:
            body = parse_payload(self.registry, f"{topic}-value", value, headers)
        except RegistryError:
            raise
        except Exception:  # The value may be in a binary format, which a format below recognizes.
            frame = body = None
        record_sample = RecordSample(topic, headers, value, body if type(body) is dict else {})
        format_name = next(name for name, record_format in FORMATS.items() if record_format.recognises(record_sample))
        if format_name == "json" and frame and self.registry:
            return self.registry.get_deserializer(frame[0], f"{topic}-value")[0]
        return None if format_name == "json" and type(body) not in (dict, list) else format_name


def _sort_by_time(records: list[KafkaRecord]) -> list[KafkaRecord]:
    return sorted(records, key=lambda record: (record.timestamp, record.offset))
