import json
import subprocess
import tomllib
from contextlib import closing
from uuid import uuid4

import numpy as np
import pandas as pd
import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression

import examples.retraining  # noqa: F401  It disables telemetry, so it must be imported before mlflow.

# isort: split
import mlflow

from examples.__main__ import main
from examples.retraining.experiment import MODEL_NAME, create_registry, start_mock_broker
from examples.retraining.pipeline import Pipeline
from examples.retraining.registry import get_serving_versions, log_model, promote_version, register_once
from examples.retraining.system import Service
from trimtab import Loop

# MLflow's own code causes both: the type hints in mlflow.types.responses, and `write_to`.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*Any type hint is inferred as AnyType:UserWarning",
    r"ignore:codecs\.open\(\) is deprecated:DeprecationWarning:mlflow",
)


class Crash(BaseException):
    """Like the end of a process, it is not caught by `except Exception`."""


def raise_crash(*_, **__):
    raise Crash


def fit_constant(value):
    return DummyRegressor().fit([[0]], [value])


def list_trigger_ids(model_name):
    """Return the trigger id of each registered version, oldest first."""
    versions = mlflow.search_model_versions(filter_string=f"name = '{model_name}'", order_by=["version_number"])
    return [version.tags.get("trigger_id") for version in versions]


def write_config(directory, bootstrap_servers, prefix):
    path = directory / "trimtab.toml"
    path.write_text(f'[kafka]\nbootstrap_servers = "{bootstrap_servers}"\nprefix = "{prefix}"\n')
    return path


def send_records(bootstrap_servers, topic, records):
    with Producer({"bootstrap.servers": bootstrap_servers, "log_level": 0}) as producer:
        for key, value in records:
            producer.produce(topic, value, key, partition=0)
        assert producer.flush(60) == 0


def test_trigger_is_trained_registered_shadowed_and_promoted(broker, tmp_path, capsys):
    main(["retraining", "--bootstrap-servers", broker.address, "--out", str(tmp_path)])
    assert "compare on version 2: better" in capsys.readouterr().out
    assert (tmp_path / "retraining.png").read_bytes().startswith(b"\x89PNG")

    (config_path,) = tmp_path.glob("*/trimtab.toml")
    topic = tomllib.loads(config_path.read_text())["kafka"]["prefix"] + ".retrain"
    with closing(Consumer({"bootstrap.servers": broker.address, "group.id": "test"})) as consumer:
        partitions = consumer.list_topics(topic, 60).topics[topic].partitions
        consumer.assign([TopicPartition(topic, partition, 0) for partition in partitions])
        trigger = json.loads(consumer.poll(60).value())
    assert trigger["data"]["model_version"] == "1"
    assert mlflow.get_registry_uri() == f"sqlite:///{config_path.parent / 'mlflow.db'}"
    assert list_trigger_ids(MODEL_NAME) == [None, trigger["id"]]
    assert get_serving_versions(MODEL_NAME) == ("2", None)

    results = pd.read_csv(tmp_path / "results.csv").pivot(index="row", columns="measure", values="value")
    error_ratios = results["error, s"] / results["error without retraining, s"]
    assert error_ratios[["normal", "shifted", "shadow"]].tolist() == [1, 1, 1]
    assert error_ratios["promoted"] < 0.3


@pytest.fixture(scope="module")
def mlflow_registry(tmp_path_factory):
    create_registry(tmp_path_factory.mktemp("mlflow"))


@pytest.fixture
def model_name(mlflow_registry):
    """A new model whose champion, version 1, predicts 1."""
    name = f"model-{uuid4().hex[:8]}"
    promote_version(name, mlflow.register_model(log_model(fit_constant(1), {}), name).version)
    return name


@pytest.fixture
def fitted_models(monkeypatch):
    """Replaces the export, which needs a worker. `fit_and_record` appends to the list."""
    monkeypatch.setattr(Pipeline, "_export_rows", lambda _: None)
    return []


def create_pipeline(model_name, config_path, fitted_models):
    def fit_and_record(_):
        fitted_models.append(fit_constant(len(fitted_models) + 2))
        return fitted_models[-1]

    return Pipeline(model_name, config_path, fit_and_record)


def test_trigger_trains_once_across_crashes_restarts_and_repeats(deployment, model_name, fitted_models, monkeypatch):
    address, topic = deployment.broker.address, f"{deployment.prefix}.retrain"
    first_id, second_id = str(uuid4()), str(uuid4())
    deployment.create_topic(topic)
    trigger_ids = [first_id, first_id, second_id, first_id]
    send_records(address, topic, [(model_name, json.dumps({"id": trigger_id})) for trigger_id in trigger_ids])
    pipeline = create_pipeline(
        model_name, write_config(deployment.directory, address, deployment.prefix), fitted_models
    )

    with monkeypatch.context() as patch, pytest.raises(Crash), pipeline:
        patch.setattr(mlflow, "register_model", raise_crash)
        pipeline.process_trigger(60)
    assert (len(fitted_models), list_trigger_ids(model_name)) == (1, [None])

    with pipeline:
        assert pipeline.process_trigger(60).version == 2
    promote_version(model_name, "2")
    with pipeline:
        assert pipeline.process_trigger(60).version == 2
        assert (len(fitted_models), get_serving_versions(model_name)) == (1, ("2", None))
        assert [pipeline.process_trigger(60).version for _ in range(2)] == [3, 2]
    assert (len(fitted_models), list_trigger_ids(model_name)) == (2, [None, first_id, second_id])
    assert mlflow.sklearn.load_model(f"models:/{model_name}/2").predict([[0]]) == [2]


def test_invalid_triggers_and_other_models_are_skipped(model_name, fitted_models, tmp_path, caplog):
    trigger_id, invalid_values = str(uuid4()), [None, "{", "[]", "{}", '{"id": 7}', """{"id": "it's"}"""]
    records = [("other", json.dumps({"id": str(uuid4())})), *[(model_name, value) for value in invalid_values]]
    with start_mock_broker() as address:
        send_records(address, "test.retrain", [*records, (model_name, json.dumps({"id": trigger_id}))])
        with create_pipeline(model_name, write_config(tmp_path, address, "test"), fitted_models) as pipeline:
            pipeline.process_trigger(60)
    assert list_trigger_ids(model_name) == [None, trigger_id]
    assert caplog.text.count("Skipped the invalid trigger") == len(invalid_values)


def test_partly_written_model_is_not_registered(model_name, monkeypatch):
    trigger_id = uuid4()
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr("skops.io.dump", raise_crash)
        register_once(model_name, trigger_id, lambda: fit_constant(2))
    assert register_once(model_name, trigger_id, lambda: fit_constant(3)).version == 2
    assert mlflow.sklearn.load_model(f"models:/{model_name}/2").predict([[0]]) == [3]


def test_only_exit_code_0_promotes_and_a_rollback_is_kept(model_name, tmp_path, monkeypatch, caplog):
    def evaluate_shadow(exit_code, output=b"{}"):
        monkeypatch.setattr(Pipeline, "_run_trimtab", lambda *_: subprocess.CompletedProcess([], exit_code, output))
        Pipeline(model_name, tmp_path, fit_constant).evaluate_shadow()
        return get_serving_versions(model_name)

    register_once(model_name, uuid4(), lambda: fit_constant(2))
    assert evaluate_shadow(1) == evaluate_shadow(3) == evaluate_shadow(2, b"") == ("1", "2")
    assert caplog.text.count("trimtab compare failed") == 1
    assert evaluate_shadow(0) == ("2", None)
    mlflow.MlflowClient().set_registered_model_alias(model_name, "champion", "1")
    assert evaluate_shadow(0) == ("1", None)


def test_failing_shadow_is_reported_and_the_champion_answers(model_name):
    shadow_model = LinearRegression().fit(pd.DataFrame({"absent_feature": [0, 1]}), [0, 1])
    register_once(model_name, uuid4(), lambda: shadow_model)
    with Loop(model_name, clock=lambda: 0) as loop, closing(Service(model_name, loop.guard)) as service:
        answers = service.answer_requests(pd.DataFrame({"size": np.arange(3.0)}, ["a", "b", "c"]))
        loop.step()
        assert answers.prediction.to_dict() == {"a": 1, "b": 1, "c": 1}
        assert loop.status().predictions == 6


def test_traces_option_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["retraining", "--traces", str(tmp_path)])
    assert "reads no trace" in capsys.readouterr().err
