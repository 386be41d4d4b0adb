"""Build SQL that parses locale-specific numbers and timestamps. An ambiguous value raises InputError."""

from duckdb import DuckDBPyConnection

from trimtab.columnar.values import TRAILING_ZERO_PATTERN
from trimtab.errors import InputError
from trimtab.streams.clock import MAX_TIMESTAMP, MIN_TIMESTAMP
from trimtab.streams.inference.stray_values import MISSING_VALUE_TEXTS

_COMMA_DECIMAL_PATTERN = r"[-+]?(\d*|\d{1,3}([. \x{a0}\x{202f}]\d{3})+),\d+([eE][-+]?\d+)?"  # 1.234,5
_COMMA_THOUSANDS_PATTERN = r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"  # 1,234.5
_DOT_THOUSANDS_PATTERN = r"[-+]?[1-9]\d{0,2}(\.\d{3})+"  # 1.234
_SPACE_OR_APOSTROPHE_PATTERN = r"['’ \x{a0}\x{202f}]"  # noqa: RUF001
_SPACE_THOUSANDS_PATTERN = r"[-+]?[1-9]\d{0,2}(" + _SPACE_OR_APOSTROPHE_PATTERN + r"\d{3})+(\.\d+)?"  # 1 234.5
_NUMBER_WITH_SYMBOL_PATTERN = r"[-+−(]?[$€£]? ?[-+]?[\d.,]*\d[\d.,]* ?[%$€£)-]?"  # noqa: RUF001
_FORMATTED_NUMBER_PATTERN = "|".join((_NUMBER_WITH_SYMBOL_PATTERN, _SPACE_THOUSANDS_PATTERN, _COMMA_DECIMAL_PATTERN))
_DOTTED_IDENTIFIER_PATTERN = r"\d+(\.\d+){2,}"  # A version or an IP address.
_MAX_INSPECTED_VALUE_COUNT = 1_000  # For each column.
_MAX_SYMBOL_CATEGORY_COUNT = 20
_MIN_TEXT_SHARE = 0.05

_SPREADSHEET_DAY_RANGE = "36526 AND 54789"  # The years 2000 to 2049, as a spreadsheet's serial day numbers.
_COMPACT_DATE_PATTERN = r"(19|20)\d{6}(\d{4}|\d{6})?"  # YYYYMMDD, with minutes or seconds.
_PERIOD_PATTERN = r"(19|20)\d\d([-/]?(0[1-9]|1[0-2]))?(\.0)?"  # A year, or a year and a month.
_TIME_FORMATS = (" %H:%M:%S.%f", " %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p", "")
_DATE_FORMATS_BY_CONVENTION = frozendict(
    day_first=("%d/%m/%y", "%d/%m/%Y", "%d.%m.%y", "%d.%m.%Y", "%d-%m-%Y"),
    month_first=("%m/%d/%y", "%m/%d/%Y", "%m-%d-%Y"),
    month_name=("%d %b %Y", "%d %B %Y", "%d-%b-%y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"),
)


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _build_match(expression: str, pattern: str) -> str:
    return f"regexp_full_match({expression}, {quote_literal(pattern)})"


def build_number_expressions(
    database: DuckDBPyConnection,
    table: str,
    text_columns: dict[str, str],
    number_columns: dict[str, str],
    file_name: str,
) -> dict[str, str]:
    """Return SQL for each column that rewrites locale-specific numbers in the form 1234.5, and keeps other text.

    `text_columns` maps each column's name to its SQL expression. `number_columns` does so for those whose every value
    can be cast, which may still have a dot between thousands. One decimal separator applies to the entire file.
    """
    text_columns = {
        name: rf"regexp_replace({expression}, '^ *\x{{2212}}([\d.,]+)', '-\1')"  # The typographic minus sign.
        for name, expression in text_columns.items()
    }
    values_by_column = {}
    for name, expression in text_columns.items():
        values = _find_formatted_numbers(database, table, expression)
        values_by_column[name] = [] if values and _is_categorical(database, table, expression) else values
    if not any(values_by_column.values()):
        return text_columns
    has_decimal_comma = _detect_decimal_comma(database, values_by_column, file_name)
    return text_columns | {
        name: _build_normalized_number(expression, has_decimal_comma)
        for name, expression in (text_columns | number_columns).items()
        if values_by_column.get(name) or (has_decimal_comma and _has_only_thousands_dots(database, table, expression))
    }


def _has_only_thousands_dots(database: DuckDBPyConnection, table: str, expression: str) -> bool:
    """Return whether a column has values with a dot, and each has the form 1.234."""
    is_thousands = _build_match(f"trim({expression})", _DOT_THOUSANDS_PATTERN)
    query = f"SELECT bool_and({is_thousands}) FROM {table} WHERE contains({expression}, '.')"
    return bool(database.sql(query).fetchall()[0][0])


def _find_formatted_numbers(database: DuckDBPyConnection, table: str, expression: str) -> list[str]:
    """Return a column's distinct values that look like numbers but cannot be cast to DOUBLE."""
    trimmed = f"trim({expression})"
    query = (
        f"SELECT DISTINCT {trimmed} FROM {table} "
        f"WHERE try_cast({expression} AS DOUBLE) IS NULL AND {_build_match(trimmed, _FORMATTED_NUMBER_PATTERN)} "
        f"ORDER BY 1 LIMIT {_MAX_INSPECTED_VALUE_COUNT}"
    )
    return [value for (value,) in database.sql(query).fetchall()]


def _is_categorical(database: DuckDBPyConnection, table: str, expression: str) -> bool:
    """Return whether a column's values such as $100 are categories among texts, and not numbers with stray texts."""
    trimmed = f"trim({expression})"
    is_number = f"try_cast({trimmed} AS DOUBLE) IS NOT NULL OR {_build_match(trimmed, _FORMATTED_NUMBER_PATTERN)}"
    missing_texts = ", ".join(map(quote_literal, ["", *sorted(MISSING_VALUE_TEXTS)]))
    number_count, text_count, text_share, has_symbol = database.sql(
        "SELECT count(DISTINCT value) FILTER (is_number), count(DISTINCT value) FILTER (NOT is_number), "
        "avg((NOT is_number)::INTEGER), bool_or(is_number AND regexp_matches(value, '[%$€£]')) "
        f"FROM (SELECT {trimmed} AS value, {is_number} AS is_number FROM {table}) "
        f"WHERE lower(value) NOT IN ({missing_texts})"
    ).fetchall()[0]
    has_few_symbols = has_symbol and number_count <= _MAX_SYMBOL_CATEGORY_COUNT and text_share >= _MIN_TEXT_SHARE
    return bool(text_count > number_count or has_few_symbols)


def build_zero_condition(expression: str, is_outcome: bool) -> str:
    """Return SQL for whether a numeric text has zeros that `Column.from_outcomes` or `from_values` keeps."""
    if is_outcome:
        return _build_match(f"trim({expression})", TRAILING_ZERO_PATTERN.pattern)
    return f"CASE WHEN contains({expression}, '.') THEN false ELSE ltrim({expression}) LIKE '0_%' END"


def _detect_decimal_comma(database: DuckDBPyConnection, values_by_column: dict[str, list[str]], file_name: str) -> bool:
    """Return whether the comma is the decimal separator. Raises InputError if a value is ambiguous or has a unit."""
    database.execute(
        "CREATE OR REPLACE TEMP TABLE formatted_numbers AS SELECT unnest(?) AS name, unnest(?) AS value",
        [
            [name for name, values in values_by_column.items() for _ in values],
            [value for values in values_by_column.values() for value in values],
        ],
    )
    is_decimal = _build_match("value", _COMMA_DECIMAL_PATTERN)
    is_thousands = _build_match("value", _COMMA_THOUSANDS_PATTERN)
    has_decimal_comma, has_thousands_comma, example = database.sql(
        f"SELECT bool_or({is_decimal} AND NOT {is_thousands}), bool_or({is_thousands} AND NOT {is_decimal}), "
        f"min(name || ' has ' || value) FILTER ({is_decimal} OR {is_thousands}) FROM formatted_numbers"
    ).fetchall()[0]
    if example and has_decimal_comma == has_thousands_comma:
        raise InputError(
            f"{file_name}: {example}, and its comma could separate decimals or thousands. "
            "Write numbers in the form 1234.5."
        )
    invalid_rows = database.sql(
        "SELECT name, value FROM formatted_numbers "
        f"WHERE NOT ({is_decimal} OR {is_thousands} OR {_build_match('value', _SPACE_THOUSANDS_PATTERN)}) "
        f"AND NOT {_build_match('value', _DOTTED_IDENTIFIER_PATTERN)} LIMIT 1"
    ).fetchall()
    if invalid_rows:
        name, value = invalid_rows[0]
        raise InputError(
            f"{file_name}: {name} has {value!r}. Write numbers with no unit or symbol, "
            "or list the feature in categorical_features."
        )
    return bool(has_decimal_comma)


def _build_normalized_number(expression: str, has_decimal_comma: bool) -> str:
    trimmed = f"trim({expression})"
    unspaced = f"regexp_replace({trimmed}, {quote_literal(_SPACE_OR_APOSTROPHE_PATTERN)}, '', 'g')"
    if has_decimal_comma:
        replacements = {
            _COMMA_DECIMAL_PATTERN: f"replace(replace({unspaced}, '.', ''), ',', '.')",
            _DOT_THOUSANDS_PATTERN: f"replace({trimmed}, '.', '')",
        }
    else:
        replacements = {_COMMA_THOUSANDS_PATTERN: f"replace({trimmed}, ',', '')"}
    replacements[_SPACE_THOUSANDS_PATTERN] = unspaced
    cases = " ".join(f"WHEN {_build_match(trimmed, pattern)} THEN {result}" for pattern, result in replacements.items())
    return f"CASE {cases} ELSE {expression} END"


def _build_epoch_seconds(number: str) -> str:
    """The magnitude of `number` gives its unit: seconds, milliseconds, microseconds or nanoseconds."""
    return (
        f"{number} / CASE WHEN abs({number}) < 1e11 THEN 1 WHEN abs({number}) < 1e14 THEN 1e3 "
        f"WHEN abs({number}) < 1e17 THEN 1e6 ELSE 1e9 END"
    )


def build_timestamp_expression(database: DuckDBPyConnection, table: str, expression: str, file_name: str) -> str:
    """Return SQL that converts the column `expression` to epoch seconds. A time without a time zone is UTC."""
    text = f"trim({expression}::VARCHAR)"
    number = f"try_cast(replace({text}, ',', '.') AS DOUBLE)"
    from_iso = f"CASE WHEN regexp_matches({text}, '^\\d{{4}}') THEN epoch_us(try_cast({text} AS TIMESTAMPTZ)) / 1e6 END"
    default_parser = f"coalesce({_build_epoch_seconds(number)}, {from_iso})"

    def find_first_row(condition: str) -> tuple[int, str | None] | None:
        """Return the number and the text of the first row that meets `condition`.

        DuckDB preserves the order of a filtered table. With ORDER BY, it would evaluate `condition` on all rows.
        """
        rows = database.sql(f"SELECT rowid + 1, {text} FROM {table} WHERE {condition} LIMIT 1").fetchall()
        return rows[0] if rows else None

    def find_invalid_row(parser: str) -> tuple[int, str | None] | None:
        return find_first_row(f"NOT coalesce(({parser}) BETWEEN {MIN_TIMESTAMP} AND {MAX_TIMESTAMP}, false)")

    is_spreadsheet_day = f"coalesce({number} BETWEEN {_SPREADSHEET_DAY_RANGE}, false)"
    if not find_first_row(f"NOT {is_spreadsheet_day}") and find_first_row("true"):
        raise InputError(
            f"{file_name}: the timestamps could be seconds or a spreadsheet's days. Write them as 2026-01-31 09:30:00."
        )
    # As epoch times, 20260131 would be in 1970 and 20260131093000 in 2612.
    from_digits = f"epoch(try_strptime(rpad({text}, 14, '0'), '%Y%m%d%H%M%S'))"
    compact_parser = f"CASE WHEN {_build_match(text, _COMPACT_DATE_PATTERN)} THEN {from_digits} END"
    period_digits = f"regexp_replace({text}, '[-/]|\\.0$', '', 'g')"
    from_period = f"epoch(try_strptime(left({period_digits} || '01', 6), '%Y%m'))"
    period_parser = f"CASE WHEN {_build_match(text, _PERIOD_PATTERN)} THEN {from_period} END"
    # The last two are faster special cases of `default_parser`.
    plain_epoch_parser = _build_epoch_seconds(f"try_cast({expression}::VARCHAR AS DOUBLE)")
    for parser in (compact_parser, period_parser, plain_epoch_parser, from_iso):
        if not find_invalid_row(parser):
            return parser
    if not (invalid_row := find_invalid_row(default_parser)):
        return default_parser
    valid_parsers = []
    for date_formats in _DATE_FORMATS_BY_CONVENTION.values():
        formats = ", ".join(quote_literal(date + time) for date in date_formats for time in _TIME_FORMATS)
        parser = f"coalesce({default_parser}, epoch_us(try_strptime({text}, [{formats}])) / 1e6)"
        if not find_invalid_row(parser):
            valid_parsers.append(parser)
    row_number, value = invalid_row
    if len(valid_parsers) > 1:
        raise InputError(
            f"{file_name}: the timestamp {value!r} could have its day or its month first. "
            "Write it as 2026-01-31 09:30:00."
        )
    if not valid_parsers:
        description = f"the timestamp {value!r}" if value else "no timestamp"
        raise InputError(
            f"{file_name}: data row {row_number} has {description}. "
            "Write it as 2026-01-31 09:30:00, or as seconds since 1970."
        )
    return valid_parsers[0]
