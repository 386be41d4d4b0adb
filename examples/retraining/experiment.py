"""Jobs grow beyond the model's training range. The pipeline retrains it, and promotes the new version."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from itertools import count
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
from confluent_kafka import Producer
from matplotlib.figure import Figure

from examples.common.deployment import start_worker
from examples.common.trial import Example, Trial
from examples.retraining.jobs import FEATURES, fit_model, generate_jobs
from examples.retraining.pipeline import Pipeline
from examples.retraining.registry import log_model, promote_version
from examples.retraining.system import Service
from trimtab import Guard

MODEL_NAME = "runtime"
INITIAL_MAX_INPUT_GB, SHIFTED_MAX_INPUT_GB = 50, 150
BATCH_JOB_COUNT, BATCH_INTERVAL_SECONDS = 100, 0.5
PHASE_BATCH_COUNT = 10  # Before the shift, between two comparisons, and after the promotion.
TIMEOUT_SECONDS = 300


def run_trial(trial: Trial) -> None:
    rng = trial.create_rng()
    first_model = fit_model(generate_jobs(rng, 2_000, INITIAL_MAX_INPUT_GB))
    reference = generate_jobs(rng, 1_000, INITIAL_MAX_INPUT_GB)
    reference["prediction"] = first_model.predict(reference[FEATURES])
    with (
        nullcontext(trial.bootstrap_servers) if trial.bootstrap_servers else start_mock_broker() as bootstrap_servers,
        start_worker(MODEL_NAME, reference, {}, bootstrap_servers, trial.output_directory) as worker,
    ):
        config_path = worker.config_path
        create_registry(config_path.parent)
        promote_version(MODEL_NAME, mlflow.register_model(log_model(first_model, {}), MODEL_NAME).version)

        def create_guard(version: str) -> Guard:
            return Guard.from_config(config_path, MODEL_NAME, version=version, cache_dir=config_path.parent)

        with (
            closing(Service(MODEL_NAME, create_guard)) as service,
            Pipeline(MODEL_NAME, config_path, fit_model) as pipeline,
        ):
            jobs = pd.concat(serve_until_promotion(rng, service, pipeline))
    jobs["error"] = (jobs.prediction - jobs.label).abs()
    jobs["first_model_error"] = (first_model.predict(jobs[FEATURES]) - jobs.label).abs()
    trial.plot_data["jobs"] = jobs.reset_index()
    for phase, phase_jobs in jobs.groupby("phase", sort=False):
        metrics = {
            "jobs": len(phase_jobs),
            "error, s": phase_jobs.error.mean(),
            "error without retraining, s": phase_jobs.first_model_error.mean(),
            "rejected, %": 100 * (1 - phase_jobs.accepted.mean()),
        }
        trial.record("Phases", phase, metrics)


def serve_until_promotion(rng: np.random.Generator, service: Service, pipeline: Pipeline) -> Iterator[pd.DataFrame]:
    """Yield each batch of jobs with its answers. In production, the service and the pipeline are two processes."""
    first_version, promoted_batch_count, deadline = service.champion, 0, time.monotonic() + TIMEOUT_SECONDS
    shadow_batch_count = 0
    for batch_index in count():
        is_shifted, is_promoted = batch_index >= PHASE_BATCH_COUNT, service.champion != first_version
        jobs = generate_jobs(rng, BATCH_JOB_COUNT, SHIFTED_MAX_INPUT_GB if is_shifted else INITIAL_MAX_INPUT_GB)
        jobs.index = [f"job-{batch_index}-{index}" for index in jobs.index]
        answers = service.answer_requests(jobs[FEATURES])
        for job_id, runtime in jobs.label.items():
            service.record_label(job_id, runtime)
        phase = "promoted" if is_promoted else "shadow" if service.shadow else "shifted" if is_shifted else "normal"
        yield jobs.join(answers).assign(phase=phase)
        if (promoted_batch_count := promoted_batch_count + is_promoted) == PHASE_BATCH_COUNT:
            return
        if not is_promoted and time.monotonic() > deadline:
            raise TimeoutError(f"no version was promoted within {TIMEOUT_SECONDS} s; the last phase was {phase!r}")
        shadow_batch_count += phase == "shadow"
        is_comparison_due = phase == "shadow" and shadow_batch_count % PHASE_BATCH_COUNT == 0
        if version := pipeline.process_trigger(BATCH_INTERVAL_SECONDS):
            print(f"  Trigger {version.tags['trigger_id']}: registered version {version.version}", flush=True)
        elif is_comparison_due and (comparison := pipeline.evaluate_shadow()):
            print(f"  trimtab compare on version {service.shadow}: {comparison['verdict']}", flush=True)
        service.load_versions()


@contextmanager
def start_mock_broker() -> Iterator[str]:
    """Yield the loopback address of librdkafka's in-process broker."""
    with Producer({"test.mock.num.brokers": 1, "log_level": 0}) as producer:
        (broker,) = producer.list_topics(timeout=10).brokers.values()
        yield f"{broker.host}:{broker.port}"


def create_registry(directory: Path) -> None:
    """Point MLflow at a new SQLite database and artifact store in `directory`."""
    uri = f"sqlite:///{directory.resolve() / 'mlflow.db'}"
    mlflow.set_tracking_uri(uri)
    mlflow.set_registry_uri(uri)
    mlflow.set_experiment(experiment_id=mlflow.create_experiment(MODEL_NAME, (directory.resolve() / "models").as_uri()))
    print(f"  MLflow's database is {uri}", flush=True)


def plot_results(figure: Figure, trials: list[Trial]) -> None:
    jobs, axes = trials[0].plot_data["jobs"], figure.subplots()
    for column, label in (("first_model_error", "without retraining"), ("error", "champion")):
        axes.plot(jobs[column].rolling(BATCH_JOB_COUNT).mean(), label=label)
    for index, phase in jobs.phase.drop_duplicates().items():
        axes.axvline(index, color="0.7", linestyle=":")
        axes.text(index, 0.98, f" {phase}", transform=axes.get_xaxis_transform(), verticalalignment="top")
    axes.set(xlabel=f"job, in seed {trials[0].seed}", ylabel="mean absolute error, s", ylim=(0, None))
    axes.legend(loc="lower right")


EXAMPLE = Example({}, run_trial, plot_results, default_seed_count=1)
