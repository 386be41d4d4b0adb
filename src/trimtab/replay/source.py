"""The interface of a replay's input."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from trimtab.files.probability_columns import FileContext
from trimtab.protocol.blocks import Block
from trimtab.protocol.policy import FeatureNaming
from trimtab.settings import Settings
from trimtab.streams.decoding.bindings import TopicBinding


class ReplayBatch(NamedTuple):
    block: Block
    read_event_count: int  # So far, including this block's.
    total_event_count: int


class ReplaySource(Protocol):
    """`str(source)` names it in messages and in the report."""

    @property
    def reference_path(self) -> Path | None: ...

    @property
    def bindings(self) -> list[TopicBinding]: ...

    @property
    def notes(self) -> Sequence[str]:
        """What `read_blocks` had to assume about the input."""

    def read_blocks(
        self, model: str, settings: Settings, naming: FeatureNaming, context: FileContext
    ) -> Iterator[ReplayBatch]:
        """Yield the model's events in time order. Raises InputError if there is no prediction."""
