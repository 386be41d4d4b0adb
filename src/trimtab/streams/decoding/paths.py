"""Paths that locate a value in a record. docs/mapping.md describes the syntax."""

import json
import re
from functools import lru_cache
from types import EllipsisType
from typing import Literal

import msgspec

type PathStep = str | int | EllipsisType  # An object key, a list index, or WILDCARD.
type PathRoot = Literal["body", "@key", "@header", "@topic", "constant"]

WILDCARD = ...  # The step [*].
_QUOTED_KEY = r'"(?:[^"\\]|\\.)*"'
_UNQUOTED_KEY = r"""[^.\[\]|'"]+"""
_ALTERNATIVE_PATTERN = re.compile(rf"""(?:{_QUOTED_KEY}|'[^']*'|[^|'"])+""")
_STEP_PATTERN = re.compile(rf"(?:^|\.)(?P<key>{_UNQUOTED_KEY})|\[(?P<subscript>-?\d+|\*|{_QUOTED_KEY})\]")
_NAMED_ROOTS: frozendict[str, PathRoot] = frozendict({"@key": "@key", "@header": "@header", "@topic": "@topic"})


class PathAlternative(msgspec.Struct, frozen=True):
    """One operand of `|` in a path. For the root "constant", the only step is the value."""

    root: PathRoot
    steps: tuple[PathStep, ...]


class FieldPath(msgspec.Struct, frozen=True):
    """A parsed path. Its value in a record is that of the first alternative that is not null."""

    text: str
    alternatives: tuple[PathAlternative, ...]

    @property
    def has_wildcard(self) -> bool:
        """Whether the path selects a list of rows in each record."""
        return any(WILDCARD in alternative.steps for alternative in self.alternatives)

    @property
    def is_flat(self) -> bool:
        """Whether each alternative is the body or one of its top-level keys, like a column name in a table."""
        return all(
            alternative.root == "body" and len(alternative.steps) <= 1 and set(map(type, alternative.steps)) <= {str}
            for alternative in self.alternatives
        )

    @property
    def feature_name(self) -> str:
        """The default name of a feature at this path: the last key, followed by any list indices after it."""
        steps = [step for step in self.alternatives[0].steps if step is not WILDCARD]
        last_key_index = max((index for index, step in enumerate(steps) if isinstance(step, str)), default=None)
        if last_key_index is None:
            return self.text
        return str(steps[last_key_index]) + "".join(f"[{step}]" for step in steps[last_key_index + 1 :])


@lru_cache(maxsize=4_096)
def normalize_header_name(name: str) -> str:
    """Bridges and servers spell the same header as `ce_id`, `Ce-Id` or `ce-id`. All become `ce_id`."""
    return name.lower().replace("-", "_")


def parse_path(text: str) -> FieldPath:
    """Raises ValueError if `text` is not a valid path."""
    alternative_texts = _ALTERNATIVE_PATTERN.findall(text)
    if "|".join(alternative_texts) != text or not alternative_texts:
        raise _build_syntax_error(text)
    return FieldPath(text, tuple(_parse_alternative(alternative.strip()) for alternative in alternative_texts))


def _parse_alternative(text: str) -> PathAlternative:
    if re.fullmatch(r"'[^']*'", text):
        return PathAlternative("constant", (text[1:-1],))
    matches = list(_STEP_PATTERN.finditer(text))
    if not text or "".join(match[0] for match in matches) != text:
        raise _build_syntax_error(text)
    steps: list[PathStep] = [
        match["key"] or (WILDCARD if match["subscript"] == "*" else json.loads(match["subscript"])) for match in matches
    ]
    if matches[-1]["key"] == "*":  # A final `*` selects the object itself.
        steps.pop()
    root = _NAMED_ROOTS.get(matches[0]["key"], "body")
    steps = steps if root == "body" else steps[1:]
    if steps.count(WILDCARD) > 1:
        raise ValueError(f"{text!r} has [*] twice. A record can have only one list of rows")
    if root == "@header":
        if not steps or not isinstance(steps[0], str):
            raise ValueError("@header needs a name, as in @header.request-id")
        steps[0] = normalize_header_name(steps[0])
    return PathAlternative(root, tuple(steps))


def _build_syntax_error(text: str) -> ValueError:
    return ValueError(
        f'{text!r} is not a path. Examples of paths: "trip.km", "rows[*].id", "scores[0]", "@key", "@header.trace-id"'
    )


def format_path(root: PathRoot, steps: tuple[PathStep, ...]) -> str:
    """Return the text that `parse_path` parses to one alternative with `root` and `steps`."""
    text: str = "" if root == "body" else root
    for step in steps:
        if step is WILDCARD:
            text += "[*]"
        elif isinstance(step, str) and re.fullmatch(r"[\w-]+", step):
            text += f".{step}" if text else step
        else:
            text += f"[{json.dumps(step, ensure_ascii=False)}]"
    return text or "*"
