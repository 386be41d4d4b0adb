"""Merge one model's small blocks into larger ones, which cost less for each row."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from trimtab.protocol.blocks import TIMESTAMPED_TABLES, Block, Predictions


def coalesce_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
    """Merge consecutive blocks, in order.

    A command ends a merged block. So does a block with very different columns, since the result would be mostly NaN.
    """
    batch: list[Block] = []
    batch_columns: set[str] = set()
    max_column_count = 0
    for block in blocks:
        columns = _list_column_names(block)
        max_column_count = max(max_column_count, len(columns))
        is_too_sparse = not columns <= batch_columns and len(batch_columns | columns) > 2 * max_column_count + 16
        if batch and (batch[-1].command or is_too_sparse):
            yield _merge_blocks(batch)
            batch, batch_columns, max_column_count = [], set(), len(columns)
        batch.append(block)
        batch_columns |= columns
    if batch:
        yield _merge_blocks(batch)


def _list_column_names(block: Block) -> set[str]:
    tables: list[Predictions] = [*filter(None, (block.predictions, block.requests, block.responses))]
    groups = [group for table in tables for group in (table.features, table.probabilities, table.attributions)]
    return set().union(*groups)


def _merge_blocks(blocks: list[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    merged = Block(1, blocks[0].model, dropped=sum(block.dropped for block in blocks), command=blocks[-1].command)
    merged.skipped = [table for block in blocks for table in block.skipped]
    merged.problems = [report for block in blocks for report in block.problems]
    for name in (*TIMESTAMPED_TABLES, "fallbacks"):
        if tables := [table for block in blocks if (table := getattr(block, name)) is not None]:
            if name in TIMESTAMPED_TABLES:
                tables = [replace(table, origin=None) if table.origin is not None else table for table in tables]
            setattr(merged, name, tables[0].concat(tables))
    return merged
