import numpy as np
import pandas as pd
import pytest
from support import traffic
from support.decoding import get_column_values

from trimtab.errors import InputError
from trimtab.files.database import open_database
from trimtab.files.log_file import LogFile
from trimtab.files.probability_columns import FileContext, resolve_probability_columns
from trimtab.settings import Settings

FRAME = traffic.make_regression_log(40, rate=1).assign(size=lambda frame: frame["size"] * 100).round(2)
DATETIMES = pd.to_datetime(FRAME.timestamp, unit="s")


def read_predictions(path):
    with open_database() as database:
        file = LogFile(database, path, ["prediction"])
        file.validate_ids()
        columns = resolve_probability_columns(file, Settings(), FileContext())
        rows = file.read_chunk(0, file.row_count).build_predictions(columns)
    return rows[rows.time.argsort()]


def format_nested_json(frame):
    features = frame[["load", "size", "idle", "zone"]].to_dict("records")
    return frame[["id", "timestamp", "prediction"]].assign(features=features).to_json(orient="records", lines=True)


CONTENT_BY_FILE_NAME = {
    "plain.csv": FRAME.to_csv(index=False),
    "semicolons and decimal commas.csv": FRAME.to_csv(index=False, sep=";", decimal=","),
    "thousands.csv": FRAME.assign(size=FRAME["size"].map("{:,.2f}".format)).to_csv(index=False),
    "tabs.tsv": FRAME.to_csv(index=False, sep="\t"),
    "bom, crlf and empty rows.csv": "\ufeff" + FRAME.to_csv(index=False, lineterminator="\r\n") + ",,,,,,,\r\n\r\n",
    "mixed line ends and spaces.csv": FRAME.to_csv(index=False).replace("\n", "\r\n   \n", 9),
    "concatenated.csv": FRAME[:9].to_csv(index=False) + "\ufeff" + FRAME[9:].to_csv(index=False),
    "title line.csv": "Exported predictions\n\n" + FRAME.to_csv(index=False),
    "padded title.csv": "Report,,,,,,,\n,,,,,,,\n" + FRAME.to_csv(index=False),
    "totals row.csv": FRAME.to_csv(index=False) + "Grand Total,,,,,,123.5,120.5\n",
    "totals in the index.csv": FRAME.to_csv() + "mean,,,0.5,1,1,,1,1\n",
    "line break in a cell.csv": FRAME.assign(label="a\nb").to_csv(index=False),
    "letter case.csv": FRAME.rename(columns={"id": "ID", "prediction": " Prediction"}).to_csv(index=False),
    "shuffled [1]'s.csv": FRAME.sample(frac=1, random_state=0).to_csv(index=False),
    "milliseconds.csv": FRAME.assign(timestamp=FRAME.timestamp * 1_000).to_csv(index=False),
    "time zone.csv": FRAME.assign(timestamp=DATETIMES.dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata")).to_csv(
        index=False
    ),
    "day first.csv": FRAME.assign(timestamp=DATETIMES.dt.strftime("%d.%m.%Y %H:%M:%S")).to_csv(index=False),
    "month first.csv": FRAME.assign(timestamp=DATETIMES.dt.strftime("%m/%d/%Y %I:%M:%S %p")).to_csv(index=False),
    "compact dates.csv": FRAME.assign(timestamp=DATETIMES.dt.strftime("%Y%m%d%H%M%S")).to_csv(index=False),
    "flat.jsonl": FRAME.to_json(orient="records", lines=True),
    "nested.jsonl": format_nested_json(FRAME),
}


def assert_file_matches_frame(path):
    predictions = read_predictions(path)
    assert np.strings.decode(predictions.ids).tolist() == FRAME.id.tolist()
    assert predictions.time.tolist() == FRAME.timestamp.tolist()
    assert predictions.prediction.numbers.tolist() == FRAME.prediction.tolist()
    assert list(predictions.features) == ["load", "size", "idle", "zone"]
    assert predictions.features["size"].numbers.tolist() == FRAME["size"].tolist()
    assert (
        np.array(predictions.features["zone"].categories)[predictions.features["zone"].codes].tolist()
        == FRAME.zone.tolist()
    )


@pytest.mark.parametrize("file_name", CONTENT_BY_FILE_NAME)
def test_each_dialect_gives_the_same_rows(tmp_path, file_name):
    (tmp_path / file_name).write_bytes(CONTENT_BY_FILE_NAME[file_name].encode())
    assert_file_matches_frame(tmp_path / file_name)


def test_gzip_and_parquet_give_the_same_rows(tmp_path):
    FRAME.to_csv(tmp_path / "log.csv.gz", index=False)
    with open_database() as database:
        database.read_csv(str(tmp_path / "log.csv.gz")).write_parquet(str(tmp_path / "log.parquet"))
    assert_file_matches_frame(tmp_path / "log.csv.gz")
    assert_file_matches_frame(tmp_path / "log.parquet")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("id,timestamp,prediction\n\udce9,1,1\n", "not UTF-8"),
        ("id,timestamp,guess\n1,1,1\n", "no column 'prediction'"),
        ("id,timestamp,prediction\n1,01/02/2026,1\n", "day or its month first"),
        ("id,timestamp,prediction\n1,1,1\n2,soon,1\n", "row 2 has the timestamp 'soon'"),
        ("id,timestamp,prediction\n,1,1\n", "row 1 needs an id"),
        ("id,timestamp,prediction\n1,46170.5,1\n", "spreadsheet's days"),
        ("id,timestamp,prediction,a\n1,1,1,1\n2,2,2,5,2\n", "Line: 3 .*Expected Number of Columns: 4 Found: 5"),
        ("id;timestamp;prediction\n1;1;1,234\n", "decimals or thousands"),
        ("id,timestamp,prediction,load\n1,1,1,12%\n", "load has '12%'"),
    ],
)
def test_ambiguous_or_invalid_file_raises_a_specific_error(tmp_path, text, message):
    (tmp_path / "log.csv").write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(InputError, match=message):
        read_predictions(tmp_path / "log.csv")


def test_numbers_and_dates_without_a_symbol_of_their_locale_are_read(tmp_path):
    text = "timestamp;prediction;count;ratio\n20260302;\u22121,5;999;0.125\n20260303;2,5;1.000;1.125\n"
    (tmp_path / "log.csv").write_text(text, encoding="utf-8")
    rows = read_predictions(tmp_path / "log.csv")
    assert rows.time.tolist() == [pd.Timestamp(f"2026-03-0{day}").timestamp() for day in (2, 3)]
    numbers = [column.numbers.tolist() for column in (rows.prediction, *rows.features.values())]
    assert numbers == [[-1.5, 2.5], [999, 1_000], [0.125, 1.125]]


@pytest.mark.parametrize(
    ("cells", "expected_dates"),
    [
        (["1999", "2024.0"], ["1999-01-01", "2024-01-01"]),
        (["202412", "2025-03"], ["2024-12-01", "2025-03-01"]),
        (["1899", "2024"], ["1970-01-01 00:31:39", "1970-01-01 00:33:44"]),  # Not only years, so seconds.
    ],
)
def test_years_and_months_give_the_start_of_the_period(tmp_path, cells, expected_dates):
    (tmp_path / "log.csv").write_text("timestamp,prediction\n" + "".join(f"{cell},1\n" for cell in cells))
    expected_times = [pd.Timestamp(date).timestamp() for date in expected_dates]
    assert read_predictions(tmp_path / "log.csv").time.tolist() == expected_times


@pytest.mark.parametrize(("groups", "row_count"), [("a b Total", 2), ("Total a Total", 3), ("a Total b", 3)])
def test_only_a_unique_last_caption_marks_a_summary_row(tmp_path, groups, row_count):
    (tmp_path / "log.csv").write_text("group,prediction\n" + "".join(f"{group},1\n" for group in groups.split()))
    assert len(read_predictions(tmp_path / "log.csv")) == row_count


def test_nested_probabilities_include_class_1(tmp_path):
    (tmp_path / "log.csv").write_text("id,timestamp,prediction,probabilities.0,probabilities.1\na,1,1,0.25,0.75\n")
    probabilities = read_predictions(tmp_path / "log.csv").probabilities
    assert {name: column.numbers[0] for name, column in probabilities.items()} == {"0": 0.25, "1": 0.75}


@pytest.mark.parametrize(
    ("delimiter", "cell", "expected"),
    [
        (",", '"a, b"', "a, b"),
        (";", '"a; ""b"""', 'a; "b"'),
        (",", r'"a, \"b\""', 'a, "b"'),
        ("\t", '"a" b', '"a" b'),
        (",", "#a", "#a"),
    ],
)
def test_special_character_far_down_a_file_is_read(tmp_path, delimiter, cell, expected):
    lines = [f"note{delimiter}prediction", *[f"a{delimiter}1"] * 30_000, f"{cell}{delimiter}2"]
    (tmp_path / "log.csv").write_text("\n".join(lines))
    last_row = read_predictions(tmp_path / "log.csv")[30_000:]
    assert (get_column_values(last_row.features["note"]), last_row.prediction.numbers.tolist()) == ([expected], [2])


def test_blank_line_and_repeated_header_far_down_a_file_are_skipped(tmp_path):
    part = "note,prediction\n" + "a,1\n" * 70_000 + " \t\n"
    (tmp_path / "log.csv").write_text(part * 2)
    assert read_predictions(tmp_path / "log.csv").prediction.numbers.tolist() == [1] * 140_000


def test_error_names_the_first_invalid_timestamp_of_several_row_groups(tmp_path):
    """DuckDB scans groups of 122,880 rows in parallel. The second group's invalid rows are found first."""
    (tmp_path / "log.csv").write_text("timestamp,prediction\n" + "1,1\n" * 120_000 + "never,1\n" * 10_000)
    with pytest.raises(InputError, match="data row 120001 has the timestamp 'never'"):
        read_predictions(tmp_path / "log.csv")
