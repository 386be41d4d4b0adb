"""Load the reference files that a configuration names, in the form that workers share."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.columnar.column import Column
from trimtab.config import Config, ModelConfig
from trimtab.protocol.blocks import Predictions
from trimtab.protocol.naming import apply_naming
from trimtab.protocol.policy import FeatureNaming
lazy from trimtab.files.data_files import compute_digest
lazy from trimtab.files.reference import read_reference

_REFERENCE_THREAD_COUNT = 4


class LoadedReference(msgspec.Struct, frozen=True):
    """The contents of a model's reference file, and the file's SHA-256 in hexadecimal."""

    predictions: Predictions
    labels: Column | None
    file_hash: str

    def describe_content(self) -> str:
        return f"{len(self.predictions):,} rows, SHA-256 {self.file_hash[:16]}"

    def remove_excluded_features(self, naming: FeatureNaming) -> LoadedReference:
        """Return a copy with an empty column for each excluded feature, so that the others keep their positions."""
        apply_naming(predictions := replace(self.predictions, context=None), naming)
        empty_column = Column(np.full(len(predictions), np.nan))
        predictions.features = {name: predictions.features.get(name, empty_column) for name in naming.features}
        return replace(self, predictions=predictions)


def load_references(config: Config) -> dict[str, LoadedReference]:
    """Load the files in parallel. DuckDB takes 0.1 s even for a small one, and hundreds would prolong an outage."""
    models = {name: model for name, model in config.models.items() if model.reference}
    with ThreadPoolExecutor(_REFERENCE_THREAD_COUNT) as executor:
        return dict(zip(models, executor.map(_load_reference, models.values()), strict=True))


def _load_reference(model: ModelConfig) -> LoadedReference:
    path = Path(model.reference or "")
    predictions, labels = read_reference(path, model, model.build_bindings())
    return LoadedReference(predictions, labels, compute_digest(path))
