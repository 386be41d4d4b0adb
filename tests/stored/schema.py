"""Schema documents of everything that trimtab stores, and the rules for changing them.

    PYTHONPATH=tests python -m stored.schema

adds new fields to the documents of the current formats. It never removes or changes a recorded field.

A document mirrors the encoded data, so that a checkpoint migration applies to it as it does to a checkpoint:

    struct              {"encoded name": ...}, with "?": "null" if it is nullable
    list                [item]
    fixed-length tuple  [first, second, ...]
    dict                {"*": value}
    scalar or array     a type string, such as "float | null"
    any other union     {"|variant": ...}, where a tagged struct's variant is its tag
"""

import json
import sys
from collections.abc import Callable, Iterator
from copy import deepcopy
from pathlib import Path

from msgspec import inspect

from trimtab.agents.checkpoint import Manifest, ModelCheckpoint
from trimtab.agents.configuration.shared import SharedConfig
from trimtab.agents.dead_letters import DeadLetter
from trimtab.agents.migrations import CHECKPOINT_FORMAT, migrate_checkpoint
from trimtab.alerts.retrain import RetrainEvent
from trimtab.broker.config_log import ConfigVersion
from trimtab.broker.history import ShadowVerdicts
from trimtab.calibration.thresholds import Thresholds
from trimtab.config import Config
from trimtab.estimators.estimator import Estimator
from trimtab.protocol.blocks import Block
from trimtab.protocol.open_alerts import OpenAlerts
from trimtab.protocol.policy import FeatureNaming, Policy, PolicyBundle
from trimtab.protocol.verdict import REASON_CODES
from trimtab.status import Alert, Incident, ModelStatus

SCHEMA_DIRECTORY = Path(__file__).parent / "schemas"
RECORD_FORMAT = 1  # Of everything but checkpoints. Other releases read these records, so they have no migrations.
RECORD_TYPES = {
    "alert": Alert,
    "block": Block,
    "configuration": Config,
    "configuration-content": SharedConfig,
    "configuration-version": ConfigVersion,
    "dead-letter": DeadLetter,
    "estimator": Estimator,
    "incident": Incident,
    "naming": FeatureNaming,
    "open-alerts": OpenAlerts,
    "policy": Policy,
    "policy-file": PolicyBundle,
    "retrain": RetrainEvent,
    "shadow-verdicts": ShadowVerdicts,
    "status": ModelStatus,
    "thresholds": Thresholds,
}
SCALAR_NAMES = {
    inspect.AnyType: "any",
    inspect.BoolType: "bool",
    inspect.BytesType: "bytes",
    inspect.FloatType: "float",
    inspect.IntType: "int",
    inspect.NoneType: "null",
    inspect.StrType: "str",
}


class StructSchema(dict):
    """A struct's document. `optional_keys` are those that stored data may lack; they are not serialized."""

    optional_keys: frozenset[str] = frozenset()


def build_schema(annotation):
    return describe_type(inspect.type_info(annotation))


def describe_type(info: inspect.Type):
    match info:
        case inspect.Metadata():
            return describe_type(info.type)
        case inspect.StructType():
            schema = StructSchema({info.tag_field: f"literal[{info.tag!r}]"} if info.tag_field else {})
            schema.update({field.encode_name: describe_type(field.type) for field in info.fields})
            schema.optional_keys = frozenset(field.encode_name for field in info.fields if not field.required)
            return list(schema.values()) if info.array_like else schema
        case inspect.CollectionType():
            return [describe_type(info.item_type)]
        case inspect.TupleType():
            return [describe_type(item) for item in info.item_types]
        case inspect.NamedTupleType():
            return describe_type(inspect.TupleType(tuple(field.type for field in info.fields)))
        case inspect.DictType():
            key_type = describe_type(info.key_type)
            return {"*" if key_type == "str" else f"*{key_type}": describe_type(info.value_type)}
        case inspect.UnionType():
            return describe_union(info)
        case inspect.LiteralType():
            return f"literal{sorted(info.values)}"
        case inspect.EnumType():
            return f"literal{sorted(member.value for member in info.cls)}"
        case inspect.CustomType():
            return info.cls.__name__
    return SCALAR_NAMES[type(info)]


def list_union_members(info: inspect.Type):
    """Flatten the nested unions that `type` aliases create."""
    if not isinstance(info, inspect.UnionType):
        return [info]
    return [member for inner in info.types for member in list_union_members(inner)]


def describe_union(info: inspect.UnionType):
    variants = {}
    for member in list_union_members(info):
        schema = describe_type(member)
        name = schema if isinstance(schema, str) else "list" if isinstance(schema, list) else "object"
        variants[getattr(member, "tag", None) or name] = schema
    if all(isinstance(schema, str) for schema in variants.values()):
        return " | ".join(sorted(variants))
    if variants.keys() == {"object", "null"} and isinstance(variants["object"], StructSchema):
        variants["object"]["?"] = "null"
        return variants["object"]
    return {f"|{name}": schema for name, schema in variants.items()}


def build_documents():
    """The current document of each stored type, by name."""
    manifest = build_schema(Manifest)
    del manifest["format"]  # The file name of the document holds it.
    reason_codes = StructSchema({reason.value: f"code {code}" for reason, code in REASON_CODES.items()})
    reason_codes.optional_keys = frozenset(reason_codes)
    return {"checkpoint": build_schema(ModelCheckpoint), "manifest": manifest, "reason-codes": reason_codes} | {
        name: build_schema(record_type) for name, record_type in RECORD_TYPES.items()
    }


def get_current_format(name):
    return CHECKPOINT_FORMAT if name in ("checkpoint", "manifest") else RECORD_FORMAT


def get_document_path(name, format_number):
    return SCHEMA_DIRECTORY / f"{name}-{format_number}.json"


def read_migrated_document(name, format_number):
    document = json.loads(get_document_path(name, format_number).read_text())
    return migrate_checkpoint(document, format_number) if name == "checkpoint" else document


def compare_schemas(recorded, current, path="$") -> Iterator[tuple[str, str]]:
    """Yields the kind and the path of each difference."""
    if isinstance(recorded, dict) and isinstance(current, dict):
        for key in recorded:
            if key in current:
                yield from compare_schemas(recorded[key], current[key], f"{path}.{key}")
            else:
                yield "removed" if is_field(key) else "retyped", f"{path}.{key}"
        for key in current:
            if key not in recorded:
                is_optional = isinstance(current, StructSchema) and key in current.optional_keys
                kind = "added" if is_optional else "added without a default" if is_field(key) else "retyped"
                yield kind, f"{path}.{key}"
    elif isinstance(recorded, list) and isinstance(current, list) and len(recorded) == len(current):
        for index, (recorded_item, current_item) in enumerate(zip(recorded, current, strict=True)):
            yield from compare_schemas(recorded_item, current_item, f"{path}[{index}]")
    elif recorded != current and isinstance(recorded, str | dict | list):  # Else a migration has filled in a constant.
        yield "retyped", path


def is_field(key):
    return not key.startswith(("?", "*", "|"))


def find_breaking_changes(recorded, current, migrate: Callable[[dict], dict] = lambda document: document):
    differences = compare_schemas(migrate(deepcopy(recorded)), current)
    return [f"{path}: {kind}" for kind, path in differences if kind != "added"]


def update_document(path: Path, current):
    """Write `current` to `path`, unless it breaks what is recorded there. Returns the breaking changes."""
    breaking_changes = find_breaking_changes(json.loads(path.read_text()), current) if path.exists() else []
    if not breaking_changes:
        path.write_text(json.dumps(current, indent=1, sort_keys=True) + "\n")
    return breaking_changes


def main():
    errors = []
    for name, document in build_documents().items():
        path = get_document_path(name, get_current_format(name))
        errors += [f"{path.name} was not updated: {change}" for change in update_document(path, document)]
    sys.exit("\n".join(errors) or None)


if __name__ == "__main__":
    main()
