"""The names of trimtab's topics, and the keys of the records on the policy topic."""

import re
from typing import Literal, Self

import msgspec

DEFAULT_PREFIX = "trimtab"
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}\Z"
# Written to the policy topic after every model's excluded features. A guard sends no telemetry until it has read it.
READY_KEY = b"ready"

type RecordKind = Literal["policy", "estimator", "naming", "alerts"]


class Topics(msgspec.Struct, frozen=True):
    """The full name of each topic, such as "trimtab.dead-letters"."""

    blocks: str
    checkpoints: str
    policies: str
    thresholds: str
    history: str
    status: str
    alerts: str
    incidents: str
    retrain: str
    dead_letters: str
    config: str

    @classmethod
    def from_prefix(cls, prefix: str) -> Self:
        return cls(**{name: f"{prefix}.{name.replace('_', '-')}" for name in cls.__struct_fields__})


def validate_model_name(model: str) -> str:
    """Return `model` unchanged. Raises ValueError if it does not match NAME_PATTERN."""
    if not re.match(NAME_PATTERN, model):
        raise ValueError(
            f"the model name {model!r} must be 1 to 100 letters, digits, dots, dashes or underscores, "
            "and start with a letter or a digit"
        )
    return model


def build_record_key(model: str, kind: RecordKind, version: str = "") -> bytes:
    return f"{model}/{kind}/{version}".encode()
