import ast
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import traffic

from examples.__main__ import main
from examples.capacity import network
from examples.common.comparison import Comparison
from examples.common.trial import Trial
from examples.microservices.cluster import Cluster
from examples.ssd_admission.devices import Replica, extract_reads

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


def run_example(name, output_directory, capsys):
    """Run one quick seed. Return the Policies table, with one row per policy and one column per metric."""
    main([name, "--quick", "--seeds", "1", "--out", str(output_directory)])
    assert "SYNTHETIC" in capsys.readouterr().out
    assert (output_directory / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    results = pd.read_csv(output_directory / "results.csv")
    assert np.isfinite(results.value).all()
    return results[results.table == "Policies"].pivot(index="row", columns="measure", values="value")


@pytest.mark.parametrize(
    ("name", "cost", "loss"),
    [
        ("capacity", "benchmark runs", "error of answers, %"),
        ("microservices", "cores", "violations, %"),
    ],
)
def test_loop_has_lower_loss_than_model_and_lower_cost_than_fallback(name, cost, loss, tmp_path, capsys):
    table = run_example(name, tmp_path, capsys)
    loop_rows = table[table.index.str.startswith("loop")]
    assert len(loop_rows) > 1
    assert (loop_rows[loss] < table[loss]["model alone"]).all()
    assert loop_rows[cost].between(table[cost]["model alone"], table[cost]["fallback alone"], "neither").all()


def test_loop_hedges_within_max_rejection_and_hedging_adds_replica_reads(tmp_path, capsys):
    table = run_example("ssd_admission", tmp_path, capsys)
    loop_rows = table.loc[["loop, euclidean", "loop, mahalanobis", "loop, auto"]]
    replica_metric = "sent to the replica, %"
    assert loop_rows["hedged, %"].between(5, 32).all()
    assert (loop_rows[replica_metric] > table[replica_metric]["model alone"]).all()


def test_examples_import_only_the_public_api():
    paths = EXAMPLES_DIRECTORY.rglob("*.py")
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {module for module in modules if module.startswith("trimtab")} == {"trimtab", "trimtab.errors"}


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [(None, "contains no"), ("", "not a CSV"), ("a,b\n1,2\n", "is missing the columns")],
)
def test_invalid_trace_error_names_the_cause(content, expected_message, tmp_path, capsys):
    if content is not None:
        (tmp_path / "server_benchmarks.csv").write_text(content)
    with pytest.raises(SystemExit):
        main(["capacity", "--traces", str(tmp_path), "--out", str(tmp_path)])
    assert expected_message in capsys.readouterr().err


def simulate_service(env, guard, requests):
    """Check and label one request per simulated second. Return `requests` with the fields of each verdict."""
    verdicts = []

    def serve_requests():
        for row in requests.to_dict("records"):
            verdicts.append(
                guard.check(row["id"], traffic.extract_features(row), row["prediction"], uncertainty=row["load"])
            )
            guard.label(row["id"], row["label"])
            yield env.timeout(1)

    env.run(env.process(serve_requests()))
    return requests.assign(
        rejected=[not verdict.accepted for verdict in verdicts],
        uncertainty=[verdict.uncertainty for verdict in verdicts],
        policy_version=[verdict.policy_version for verdict in verdicts],
    )


def test_loop_is_compared_with_the_threshold_of_equal_rejection_count(tmp_path):
    trial, requests = Trial(example_name="eta", seed=0, output_directory=tmp_path), traffic.make_regression_log(400)

    def compute_metrics(decisions):
        return {"cost": decisions.rejected.sum(), "loss": decisions.load[~decisions.rejected].sum()}

    comparison = Comparison(
        trial=trial,
        simulate=lambda env, guard: simulate_service(env, guard, requests),
        compute_metrics=compute_metrics,
        cost_metrics=["cost"],
        loss_metrics=["loss"],
    )
    reference = traffic.make_reference(row_count=300)
    comparison.run_loop("loop", None, reference, duration_seconds=400, step_seconds=10, estimator="euclidean")
    cost, loss, gap = (result["value"] for result in trial.results)
    assert gap == pytest.approx(loss - np.sort(requests.load)[:-cost].sum())


def test_simulation_runs_against_a_real_worker(broker, tmp_path):
    trial = Trial(
        example_name="eta", seed=0, output_directory=tmp_path, bootstrap_servers=broker.address, is_quick=True
    )
    reference = traffic.make_reference(row_count=300)
    with trial.deploy(reference, duration_seconds=600, step_seconds=1, target_rejection=0.2) as deployment:
        decisions = simulate_service(deployment.env, deployment.create_guard(), traffic.make_regression_log(600))
        status = deployment.get_status()
    assert decisions.policy_version.min() > 0
    assert status["target_rejection"] == 0.2
    assert status["labels_joined"] > 0


def test_variance_propagation_agrees_with_sampling(monkeypatch):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(100, 2))
    model = network.BayesianNetwork(inputs, inputs[:, 0] + rng.normal(0, 0.1, 100), seed=0, step_count=1_000)
    inlier, outlier = np.zeros(2), np.array([6.0, -6.0])
    assert model.predict_by_propagation(outlier)[1] > 2 * model.predict_by_propagation(inlier)[1]
    assert model.predict_by_sampling(outlier)[1] == pytest.approx(model.predict_by_propagation(outlier)[1], rel=0.4)
    monkeypatch.setattr(network, "SAMPLING_RELATIVE_TOLERANCE", 0)  # Draw the maximum number of samples.
    assert model.predict_by_sampling(outlier) == pytest.approx(model.predict_by_propagation(outlier), rel=0.06)


def test_cluster_recovers_a_known_latency_function_at_an_unseen_load():
    rng = np.random.default_rng(0)
    samples = pd.DataFrame(
        {"users": rng.choice([4, 16, 64], 6_000), "cores": rng.uniform(10, 100, 6_000), "used_cores": 1}
    )
    samples["latency"] = 100 * 8 ** (1 / (1 + (samples.cores / (8 * np.sqrt(samples.users))) ** 4))
    assert Cluster(samples).get_latency_ms(36, 48, 0.5) == pytest.approx(100 * 8**0.5, rel=0.03)


def test_read_features_use_only_data_known_at_submission():
    workload = pd.DataFrame(
        {
            "ts_submit_ms": [0, 1, 2, 3, 4, 5],
            "latency_us": [100, 9_000, 300, 400, 5_000, 700],
            "size_bytes": np.array([1, 2, 3, 4, 5, 6]) * 1_024,
            "is_read": 1,
        }
    )
    features = np.expm1(extract_reads(workload).iloc[-1, :6]).tolist()
    assert features == pytest.approx([6, 2, 2 + 5, 400, 300, 100])


def test_redirected_reads_queue_and_delay_background_reads():
    reads = pd.DataFrame({"time": [0, 1, 2, 30], "in_flight": [0, 1, 0, 2], "bytes_in_flight": 0})
    replica = Replica(reads.assign(latency=5 + 2 * reads.in_flight), duration_seconds=30)  # Service time: 2 seconds.
    assert replica.submit_read(0.5, 0) == pytest.approx((7 + 2, 1.5 + 0.5))
    assert replica.submit_read(0.5, 0) == pytest.approx((7 + 4, 2 + 2))
