"""The error for a column that a file lacks."""

from difflib import get_close_matches
from pathlib import Path

from trimtab.errors import InputError

_MAX_LISTED_COLUMN_COUNT = 40
_MAX_NAME_LENGTH = 60
_FLAG_BY_FIELD = frozendict(features="--feature-columns", probabilities="--probability-column")


def build_missing_column_error(
    path: Path, file_columns: list[str], field_name: str, column_name: str, is_label_file: bool
) -> InputError:
    """`column_name` is the name under which the field was sought."""
    is_label_field = is_label_file or field_name == "label"
    flag_name = f"label_{field_name}" if is_label_file and field_name != "label" else field_name
    flag = _FLAG_BY_FIELD.get(field_name, f"--{flag_name.replace('_', '-')}-column")
    listed_names = ", ".join(repr(name[:_MAX_NAME_LENGTH]) for name in file_columns[:_MAX_LISTED_COLUMN_COUNT])
    if (omitted_count := len(file_columns) - _MAX_LISTED_COLUMN_COUNT) > 0:
        listed_names += f" and {omitted_count} more"
    matches = get_close_matches(column_name, file_columns, n=1)
    return InputError(
        f"{path} has no column {column_name!r}. Its columns are {listed_names}. "
        + (f"Did you mean {matches[0]!r}? " if matches else "")
        + f"Name the column with {flag} in `trimtab replay`, "
        f"or with {'labels' if is_label_field else 'predictions'}.{field_name} in trimtab.toml."
    )
