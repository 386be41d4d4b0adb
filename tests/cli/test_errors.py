"""An error that the user can fix gives one message and a nonzero exit code, with no traceback."""

import socket

import pytest
from support.brokers import find_free_port
from support.deployment import run_trimtab

from trimtab.config import load_config
from trimtab.errors import ConfigError


def get_error_message(result):
    """Return stderr, after checking that it has one line and that the exit code is 1."""
    assert result.returncode == 1
    (message,) = result.stderr.splitlines()
    return message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[models.eta]\ntarget_rejecton = 0.1", "models.eta.target_rejecton. Did you mean target_rejection"),
        ("[models.eta]\npredictions.Topic = 'a'", "Did you mean topic"),
        ("[kafak]", "Did you mean kafka"),
        ("[models.eta]\ntarget_rejection = 10", "models.eta.target_rejection: Expected `float` < 1"),
        ("[models.eta]\nmax_rejection = 0.05", "below target_rejection"),
        ("[models.eta]\nlabel_window = 'a week'", "not a duration"),
        ("[models.eta]\nestimator = 'magic'", "models.eta.estimator.*'magic'.*auto, euclidean"),
        ("[models.eta]\nmax_width = 1\ndistance_percentile = 90", "keep one"),
        ("[models.'a/b']", "model name"),
        ("[kafka]\nbootstrap_servers = 'kafka://host:9092'", "host:port"),
        ("[kafka", "line 1|end of document"),
    ],
)
def test_invalid_config_error_names_the_problem(tmp_path, text, message):
    (tmp_path / "trimtab.toml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_config(tmp_path / "trimtab.toml")


def test_missing_config_is_reported(tmp_path):
    assert "cannot read trimtab.toml" in get_error_message(run_trimtab("run", cwd=tmp_path))


@pytest.mark.parametrize("command", [["run", "--metrics-port", "0"], ["status"], ["demo"]])
def test_unreachable_broker_is_reported(tmp_path, command):
    address = f"127.0.0.1:{find_free_port()}"
    result = run_trimtab(*command, "--bootstrap-servers", address, cwd=tmp_path)
    assert f"cannot reach Kafka at {address}" in get_error_message(result)


def test_metrics_port_in_use_is_reported(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        address = f"127.0.0.1:{find_free_port()}"
        result = run_trimtab("run", "--bootstrap-servers", address, "--metrics-port", port, cwd=tmp_path)
    assert f"cannot serve metrics on 127.0.0.1:{port}" in get_error_message(result)


def test_missing_log_file_is_reported(tmp_path):
    result = run_trimtab("replay", "--predictions", "absent.csv", cwd=tmp_path)
    assert "absent.csv: no such file" in get_error_message(result)


def test_unreachable_broker_is_no_verdict_of_compare(tmp_path):
    address = f"127.0.0.1:{find_free_port()}"
    result = run_trimtab("compare", "m", "v1", "v2", "--bootstrap-servers", address, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert f"cannot reach Kafka at {address}" in result.stderr
