import pytest
from support.decoding import build_records, decode_records

from trimtab.streams.formats.format import MAX_CAUSE_LENGTH, Unreadable


def get_causes(*values):
    return decode_records(build_records(*values), features="x[*]", prediction="y[*]").dead_letter_causes


# Each pair fails in one way, with different numbers in the two messages.
FAILING_PAIRS = frozendict(
    invalid_json=(b'{"id": }', b'{"id": 1, "y": }'),
    too_large=(b" " * 2_000_000, b" " * 3_000_000),
    row_count=({"id": 1, "x": [[1]], "y": [1, 2]}, {"id": 2, "x": [[1], [2]], "y": [1, 2, 3]}),
    not_probabilities=({"id": 1, "y": [[3, 4]]}, {"id": 2, "y": [[3, 4, 5]]}),
)


@pytest.mark.parametrize("failure", FAILING_PAIRS)
def test_causes_that_differ_only_in_numbers_have_one_kind(failure):
    first_cause, second_cause = get_causes(*FAILING_PAIRS[failure])
    assert first_cause != second_cause
    assert first_cause.kind == second_cause.kind


def test_different_failures_have_different_kinds():
    values = [
        *[value for value, _ in FAILING_PAIRS.values()],
        {"id": 1},
        {"y": [1]},
        {"id": {}, "y": [1]},
        {"id": "x" * 1_000, "y": [1]},
        {"id": 1, "y": [1], "timestamp": "noon"},
        {"id": 1, "y": [1], "timestamp": 1e30},
    ]
    assert len({cause.kind for cause in get_causes(*values)}) == len(values)


def test_unreadable_needs_only_a_message():
    error = Unreadable("it has no trace")
    assert str(error) == error.cause == error.cause.kind == "it has no trace"


def test_long_cause_is_truncated():
    assert Unreadable("x" * 1_000).cause == "x" * MAX_CAUSE_LENGTH
