"""Replay from files: tables with one column for each field, or dumps of a topic's records."""

from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile

import msgspec
from duckdb import DuckDBPyConnection
from msgspec.structs import replace

from trimtab.columnar.column import Column
from trimtab.errors import InputError
from trimtab.files.column_layout import is_index_name
from trimtab.files.data_files import list_data_files
from trimtab.files.database import open_database
from trimtab.files.log_file import LogFile
from trimtab.files.probability_columns import FileContext, describe_score, list_classes, resolve_probability_columns
from trimtab.protocol.blocks import MAX_CLASS_COUNT, Block, Fallbacks
from trimtab.protocol.policy import FeatureNaming
from trimtab.replay.column_overrides import DEFAULT_LABEL_BINDING, DEFAULT_PREDICTION_BINDING, ColumnOverrides
from trimtab.replay.external_sort import ExternalSorter
from trimtab.replay.file_records import RecordReader
from trimtab.replay.label_times import assign_label_times
from trimtab.replay.source import ReplayBatch
from trimtab.settings import Settings
from trimtab.streams.decoding.bindings import NO_TOPIC, TopicBinding, resolve_shared_topics
from trimtab.streams.decoding.decoders import ModelDecoder
from trimtab.streams.decoding.label_values import translate_labels
from trimtab.streams.decoding.paths import FieldPath, parse_path

_CHUNK_ROW_COUNT = 20_000
_FEATURES_OR_OTHER_KEYS = parse_path("features | *")


class FileSource(msgspec.Struct, frozen=True):
    """A ReplaySource. If `labels_path` is None, labels are read from the predictions file."""

    predictions_path: Path
    labels_path: Path | None = None
    reference_path: Path | None = None
    model_bindings: list[TopicBinding] = []  # Their topics are ignored.
    overrides: ColumnOverrides = msgspec.field(default_factory=ColumnOverrides)
    notes: list[str] = []

    def __str__(self) -> str:
        return str(self.predictions_path)

    @property
    def bindings(self) -> list[TopicBinding]:
        return self.overrides.override_bindings(self.model_bindings)

    def read_blocks(
        self, model: str, settings: Settings, naming: FeatureNaming, context: FileContext
    ) -> Iterator[ReplayBatch]:
        with TemporaryFile() as spill_file:
            sorter = ExternalSorter(model, spill_file)
            with open_database() as database:
                self._load_files(_FileLoader(database, sorter, model, settings, naming, context, self.notes))
            yield from sorter.read_sorted_blocks(settings.max_pending)

    def _load_files(self, loader: _FileLoader) -> None:
        """Labels come first, because their classes show which columns of the predictions are probabilities."""
        prediction_bindings, label_bindings = self._resolve_bindings()
        flags, labels = self.overrides.paths.keys(), None
        flagged_fields = flags - {"label_id", "label_timestamp"}
        if self.labels_path:
            label_fields = [name.removeprefix("label_") for name in flags if name.startswith("label")]
            labels = loader.load_file(self.labels_path, label_bindings, label_fields)
        if self.labels_path or loader.context.has_reference_labels:
            flagged_fields -= {"label"}
        predictions = loader.load_file(self.predictions_path, prediction_bindings, flagged_fields, not labels)
        if not (row_count := loader.sorter.count_rows("predictions", "responses")):
            raise InputError(f"{predictions.path} has no rows{f' of {loader.model}' if self.model_bindings else ''}.")
        # A file with nothing but labels is joined to the predictions by row number.
        if labels and not (
            labels.table
            and labels.table.column_names == ["label"]
            and labels.table.row_count == row_count
            and not predictions.has_ids
        ):
            for table in filter(None, [predictions.table, labels.table]):
                table.require_columns("id")
        if not predictions.has_ids:
            self.notes.append(f"{predictions.path.name} has no ids (--id-column), so each row's number is its id.")
        if not predictions.has_timestamps:
            self.notes.append(
                f"{predictions.path.name} has no timestamps (--timestamp-column), so row order stands for time, "
                "at one row a second from 1970-01-01."
            )
        if labels and not (labels.has_timestamps and predictions.has_timestamps):
            self._align_labels(loader, labels)

    def _align_labels(self, loader: _FileLoader, labels: _LoadedFile) -> None:
        label_count = loader.sorter.count_rows("labels")
        unmatched_count = assign_label_times(loader.database, loader.sorter, loader.model)
        if unmatched_count == label_count > 0:
            raise InputError(
                f"No id in {labels.path} occurs in {self.predictions_path}. Check --id-column and --label-id-column."
            )
        cause = "" if labels.has_timestamps else f"{labels.path.name} has no timestamps (--label-timestamp-column). "
        self.notes.append(f"{cause}Each label counts from its prediction's time.")
        if unmatched_count:
            self.notes.append(f"{unmatched_count:,} of {label_count:,} labels match no prediction, and were left out.")

    def _resolve_bindings(self) -> tuple[list[TopicBinding], list[TopicBinding]]:
        """Return the bindings of the predictions file, of which the last reads labels, and those of the labels file."""
        bindings = [replace(binding, topic=NO_TOPIC) for binding in self.bindings]
        by_source = {binding.source_key: binding for binding in reversed(bindings)}
        predictions = by_source.get("predictions", DEFAULT_PREDICTION_BINDING)
        has_default_features = predictions.fields.get("features") == DEFAULT_PREDICTION_BINDING.fields["features"]
        if predictions.role == "predictions" and has_default_features:
            prediction_bindings = [
                replace(predictions, fields=predictions.fields | {"features": _FEATURES_OR_OTHER_KEYS})
            ]
        else:
            prediction_bindings = [predictions, *filter(None, [by_source.get("requests")])]
        label_bindings = [binding for binding in bindings if binding.role == "labels"] or [DEFAULT_LABEL_BINDING]
        inline_labels = _build_inline_label_binding(predictions, label_bindings)
        file_bindings = resolve_shared_topics([*prediction_bindings, inline_labels])
        if len(prediction_bindings) == 1 and not predictions.is_topic_shared:  # A null is then a missing prediction.
            file_bindings[0] = replace(file_bindings[0], is_topic_shared=False)
        return file_bindings, resolve_shared_topics(label_bindings[-1:])


def _build_inline_label_binding(predictions: TopicBinding, label_bindings: list[TopicBinding]) -> TopicBinding:
    """Return the binding for labels in the predictions file: in records of their own, or in each prediction's row."""
    for binding in label_bindings:
        if binding.is_topic_shared:  # Where a label's record lacks the default key, it has the prediction's.
            return replace(
                binding,
                fields=binding.fields
                | {
                    name: replace(path, alternatives=path.alternatives + fallback_path.alternatives)
                    for name in {"id", "timestamp"} - binding.explicit_fields
                    if isinstance(path := binding.fields.get(name), FieldPath)
                    and isinstance(fallback_path := predictions.fields.get(name), FieldPath)
                },
            )
    fields = {name: path for name, path in predictions.fields.items() if name in ("id", "timestamp")}
    fields["label"] = label_bindings[0].fields["label"]
    explicit_fields = predictions.explicit_fields | (label_bindings[0].explicit_fields & {"label"})
    label_values = label_bindings[0].label_values
    return replace(
        predictions, role="labels", fields=fields, explicit_fields=explicit_fields, label_values=label_values
    )


def _copy_prediction_times(block: Block, fallbacks: Fallbacks) -> None:
    """Give each fallback the time of the first prediction with its id."""
    if rows := block.predictions or block.responses:
        order = rows.ids.argsort(kind="stable")
        fallbacks.time = Column(rows.time[order[rows.ids.searchsorted(fallbacks.ids, sorter=order)]])


class _LoadedFile(msgspec.Struct, frozen=True):
    path: Path
    has_timestamps: bool
    table: LogFile | None = None  # None if the file was read as records, which always have ids.

    @property
    def has_ids(self) -> bool:
        return self.table is None or "id" in self.table.column_names


class _FileLoader(msgspec.Struct):
    """Adds the events of each file to `sorter`."""

    database: DuckDBPyConnection
    sorter: ExternalSorter
    model: str
    settings: Settings
    naming: FeatureNaming
    context: FileContext
    notes: list[str]

    def load_file(
        self, path: Path, bindings: list[TopicBinding], flagged_fields: Collection[str], reads_labels: bool = True
    ) -> _LoadedFile:
        """The last of `bindings` reads labels. Without `reads_labels`, it only keeps them out of the features."""
        decoder = ModelDecoder(self.model, bindings if reads_labels else bindings[:-1], self.naming)
        reader, has_records = RecordReader(decoder, flagged_fields), False
        partition_names = list_data_files(path).build_partition_expressions()
        has_other_keys = bindings[0].fields.get("features") == _FEATURES_OR_OTHER_KEYS
        with closing(reader.read_blocks(self.database, path)) as blocks:
            for block in blocks:
                if block.fallbacks and not reader.has_timestamps:
                    _copy_prediction_times(block, block.fallbacks)
                self._add_block(block, partition_names if has_other_keys else ())
                has_records = True
        if has_records:
            return _LoadedFile(path, reader.has_timestamps)
        table = self._load_table(path, bindings, flagged_fields, reads_labels)
        return _LoadedFile(path, "timestamp" in table.column_names, table)

    def _load_table(
        self, path: Path, bindings: list[TopicBinding], flagged_fields: Collection[str], reads_labels: bool
    ) -> LogFile:
        has_predictions = bindings[0].role != "labels"
        file = LogFile(
            self.database,
            path,
            required_columns=["prediction" if has_predictions else "label"],
            categorical_features=self.settings.categorical_features,
            excluded_features=self.naming.excluded,
            bindings=bindings,
            model=self.model,
            flagged_fields=flagged_fields,
        )
        if has_predictions:  # Row order does not stand in for a column that a mapping names.
            file.require_columns(*sorted(bindings[0].explicit_fields & bindings[0].fields.keys() & {"id", "timestamp"}))
        file.validate_ids()
        columns = resolve_probability_columns(file, self.settings, self.context) if has_predictions else None
        if columns and columns.has_score:
            self.notes.append(describe_score(file, columns))
        has_labels = reads_labels and "label" in file.column_names
        for start in range(0, file.row_count, _CHUNK_ROW_COUNT):
            chunk, block = file.read_chunk(start, start + _CHUNK_ROW_COUNT), Block(format=1, model=self.model)
            if columns:
                block.predictions, block.fallbacks = chunk.build_predictions(columns), chunk.build_fallbacks()
            if has_labels:
                block.labels = chunk.build_labels(self.naming.classes)
                block.labels.label = translate_labels(block.labels.label, bindings[-1].label_values)
            self._add_block(block, file.partition_features)
        file.drop_table()
        return file

    def _add_block(self, block: Block, partition_features: Collection[str]) -> None:
        """A partition column is a feature only if the reference has it, or if it defines the segments."""
        kept_features = {*self.context.reference_features, self.settings.segments}
        if block.predictions:
            block.predictions.features = {
                name: column
                for name, column in block.predictions.features.items()
                if (name in kept_features or name not in partition_features) and not is_index_name(name)
            }
            block.predictions.features = _match_name_case(block.predictions.features, self.context.reference_features)
        elif block.labels and len(self.context.classes) < MAX_CLASS_COUNT:
            classes = dict.fromkeys([*self.context.classes, *list_classes(block.labels.label)])
            self.context = replace(self.context, classes=tuple(islice(classes, MAX_CLASS_COUNT)))
        self.sorter.add_block(block)


def _match_name_case(features: dict[str, Column], reference_names: Collection[str]) -> dict[str, Column]:
    """Give each feature the reference's letter case, which a database's export may have changed."""
    absent_names = {name.casefold(): name for name in sorted(reference_names) if name not in features}
    return {
        name if name in reference_names else absent_names.pop(name.casefold(), name): column
        for name, column in features.items()
    }
