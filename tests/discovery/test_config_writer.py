import tomllib

import pytest

from trimtab.discovery.config_writer import format_config


def test_config_round_trips_through_toml():
    tables = {
        "kafka": {"bootstrap_servers": "kafka:9092", "security": {"tls": True}},
        "models": {"eta.v2": {"predictions": {"topic": ["a", "b"], "where": {"meta.name | ''": ["eta", ""]}}}},
    }
    assert tomllib.loads(format_config(tables)) == tables


@pytest.mark.parametrize(
    ("key", "value", "has_comment"),
    [("features", "*", True), ("features", "inputs", False), ("prediction", False, True), ("prediction", "y", False)],
)
def test_comment_depends_on_the_value(key, value, has_comment):
    _, line, *_ = format_config({"models": {"eta": {"predictions": {key: value}}}}).splitlines()
    assert line.startswith(f"predictions.{key} = ")
    assert ("  # " in line) == has_comment
