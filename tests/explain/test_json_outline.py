import json
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from trimtab.explain.json_outline import format_json_outline

STRINGS = st.text("XYZ\x1b", min_size=1)
DOCUMENTS = st.recursive(
    STRINGS | st.none(), lambda children: st.lists(children) | st.dictionaries(STRINGS, children), max_leaves=12
)


def collect_leaves(value):
    if not isinstance(value, dict | list):
        return [value or "null"]
    children = value.values() if isinstance(value, dict) else value
    return [leaf for child in children for leaf in collect_leaves(child)]


def test_outline_indents_nested_values_and_shows_lists_of_objects_as_tables():
    nodes = [{"node": "a", "score": 0.25}, {"node": "longer", "ruled_out": "heat"}]
    context = {"why": "two\nlines", "task": {"gpus": 1, "types": []}, "nodes": nodes, "mixed": [None, {"a": [[1]]}]}
    assert format_json_outline(json.dumps(context).encode()) == [
        "why: two\\nlines",
        "task: gpus=1, types=[]",
        "nodes:",
        "  node    score  ruled_out",
        "  a       0.25",
        "  longer         heat",
        "mixed:",
        "  - null",
        "  - a:",
        "      - [1]",
    ]


def test_too_deeply_nested_json_is_shown_as_text():
    document = b"[" * 5_000 + b"]" * 5_000
    assert format_json_outline(document) == [document.decode()]


@given(DOCUMENTS)
def test_outline_has_every_value_and_escapes_control_characters(document):
    text = " ".join(format_json_outline(json.dumps(document).encode()))
    assert text.isprintable()
    for leaf, count in Counter(collect_leaves(document)).items():
        assert text.count(leaf.replace("\x1b", "\\x1b")) >= count
