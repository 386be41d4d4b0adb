import numpy as np
from support import traffic

from trimtab.protocol.blocks import Block, Command
from trimtab.protocol.events import build_predictions
from trimtab.streams.coalescing import coalesce_blocks


def build_block(request_id, features):
    return Block(1, "m", build_predictions([request_id], [traffic.START_TIMESTAMP], [features], [1.5]), dropped=1)


def test_command_keeps_its_position_among_blocks():
    command_block = Block(1, "m", command=Command("pin", "order"))
    first, second = coalesce_blocks(
        [build_block(0, {"a": 1}), build_block(1, {"b": 2}), command_block, build_block(2, {"a": 3})]
    )
    assert (first.predictions.ids.tolist(), first.dropped, first.command) == ([b"0", b"1"], 2, command_block.command)
    np.testing.assert_array_equal(first.predictions.features["b"].numbers, [np.nan, 2])
    assert (second.predictions.ids.tolist(), second.command) == ([b"2"], None)


def test_blocks_with_disjoint_features_do_not_make_a_sparse_table():
    blocks = list(coalesce_blocks(build_block(row, {f"{row}-{index}": 1 for index in range(50)}) for row in range(100)))
    assert sum(len(block.predictions) for block in blocks) == 100
    assert sum(len(block.predictions) * len(block.predictions.features) for block in blocks) <= 3 * 100 * 50
