"""A stored field cannot be renamed, retyped or removed without a new format and a migration."""

import json
from typing import Literal

import msgspec
import pytest
from stored.schema import (
    build_documents,
    build_schema,
    compare_schemas,
    find_breaking_changes,
    get_current_format,
    get_document_path,
    read_migrated_document,
    update_document,
)

DOCUMENTS = build_documents()


@pytest.mark.parametrize(
    ("name", "format_number"),
    [(name, number) for name in DOCUMENTS for number in range(1, get_current_format(name) + 1)],
)
def test_released_schema_is_contained_in_the_current_one(name, format_number):
    breaking_changes = find_breaking_changes(read_migrated_document(name, format_number), DOCUMENTS[name])
    assert not breaking_changes, "keep the encoded name and type, or add a checkpoint format and its migration"


@pytest.mark.parametrize("name", DOCUMENTS)
def test_every_current_field_is_recorded(name):
    recorded = json.loads(get_document_path(name, get_current_format(name)).read_text())
    new_paths = [path for kind, path in compare_schemas(recorded, DOCUMENTS[name]) if kind == "added"]
    assert not new_paths, "record them with `PYTHONPATH=tests python -m stored.schema`"


def build_example_schema(*fields, class_name="Counter", **options):
    """A struct with these fields, nested in a dict, a list and an optional."""
    counter = msgspec.defstruct(class_name, fields, kw_only=True, **options)
    return build_schema(msgspec.defstruct("Root", [("counters", dict[str, list[counter | None]])]))


COUNT, UNIT = ("count", int, 0), ("unit", Literal["s", "ms"], "s")
RELEASED = build_example_schema(COUNT, UNIT)


def test_document_mirrors_the_data():
    assert json.loads(json.dumps(RELEASED)) == {
        "counters": {"*": [{"count": "int", "unit": "literal['ms', 's']", "?": "null"}]}
    }


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        pytest.param([("total", int, 0), UNIT], "count: removed", id="renamed"),
        pytest.param([UNIT], "count: removed", id="removed"),
        pytest.param([("count", float, 0), UNIT], "count: retyped", id="retyped"),
        pytest.param([("count", int | None, 0), UNIT], "count: retyped", id="nullable"),
        pytest.param([("count", list[int], []), UNIT], "count: retyped", id="list"),
        pytest.param([COUNT, ("unit", Literal["s"], "s")], "unit: retyped", id="literal"),
        pytest.param([COUNT, UNIT, ("limit", int)], "limit: added without a default", id="required"),
    ],
)
def test_breaking_change_is_detected_and_never_recorded(fields, expected, tmp_path):
    current, path = build_example_schema(*fields), tmp_path / "counter-1.json"
    assert find_breaking_changes(RELEASED, current) == [f"$.counters.*[0].{expected}"]
    path.write_text(json.dumps(RELEASED))
    assert update_document(path, current)
    assert json.loads(path.read_text()) == RELEASED


def test_changed_union_tag_is_detected():
    def build_union_schema(*tags):
        first, second = (msgspec.defstruct("Part", [COUNT], tag=tag) for tag in tags)
        return build_schema(first | second)

    changes = find_breaking_changes(build_union_schema("forest", "curve"), build_union_schema("trees", "curve"))
    assert changes == ["$.|forest: retyped", "$.|trees: retyped"]


def test_python_names_are_not_locked():
    assert build_example_schema(UNIT, ("total", int, 0), class_name="Total", rename={"total": "count"}) == RELEASED


def test_field_with_a_default_is_compatible_and_gets_recorded(tmp_path):
    current, path = build_example_schema(COUNT, UNIT, ("limit", int, 0)), tmp_path / "counter-1.json"
    assert list(compare_schemas(RELEASED, current)) == [("added", "$.counters.*[0].limit")]
    path.write_text(json.dumps(RELEASED))
    assert not update_document(path, current)
    assert json.loads(path.read_text()) == current


def test_migration_permits_a_rename_and_a_required_field():
    def migrate(plain):
        for counters in plain["counters"].values():
            for counter in counters:
                counter.update(total=counter.pop("count"), limit=0)
        return plain

    current = build_example_schema(("total", int, 0), UNIT, ("limit", int))
    assert len(find_breaking_changes(RELEASED, current)) == 2
    assert not find_breaking_changes(RELEASED, current, migrate)
