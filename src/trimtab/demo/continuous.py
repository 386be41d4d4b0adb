"""`trimtab demo --serve`: run only the service, indefinitely, for an external worker and dashboards."""

from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic, sleep

from trimtab.broker.cluster import TopicReader
from trimtab.config import Config
from trimtab.demo.service import MODEL_NAME, SERVE_INTERVAL_SECONDS, DemoService
from trimtab.errors import ConfigError

_PHASE_SECONDS = 60.0
_POLICY_POLL_INTERVAL_SECONDS = 0.2
_TRIGGER_POLL_TIMEOUT_SECONDS = 0.5


def serve_forever(config: Config) -> None:
    kafka, model = config.kafka, config.models.get(MODEL_NAME)
    if not model or not model.reference:
        raise ConfigError(f"--serve needs models.{MODEL_NAME}.reference in the configuration. It writes that file.")
    with TemporaryDirectory(prefix="trimtab-demo-") as cache_directory:
        service = DemoService(Path(cache_directory), kafka)
        try:
            if not Path(model.reference).exists():
                service.write_reference(Path(model.reference))
            print("Waiting for a worker's first policy.", flush=True)
            while not service.has_policy():
                sleep(_POLICY_POLL_INTERVAL_SECONDS)
            with kafka.create_cluster_client().open_reader([kafka.topics.retrain]) as trigger_reader:
                trigger_reader.seek_from_end(0)
                while True:
                    _run_cycle(service, trigger_reader)
        finally:
            service.close()


def _run_cycle(service: DemoService, trigger_reader: TopicReader) -> None:
    """Run each phase once. The drifting parameters alternate between two values, so every cycle has new drift."""
    simulator = service.simulator
    _run_phase(service, f"Steady traffic, on version {service.version}.")
    simulator.basket_value = 100 - simulator.basket_value
    _run_phase(service, "Drift without degradation: prices change.")
    if simulator.suburb_share:
        simulator.suburb_km = 42 - simulator.suburb_km
    simulator.suburb_share = 0.5
    _run_phase(service, "Drift with degradation: orders come from distances outside the training data.")
    if trigger_reader.poll_records(_TRIGGER_POLL_TIMEOUT_SECONDS):
        service.retrain_model()
        _run_phase(service, f"Received a retrain trigger. Version {service.version} is serving.")
    simulator.is_courier_load_missing = True
    _run_phase(service, "An upstream fault: courier_load is missing.")
    simulator.is_courier_load_missing = False


def _run_phase(service: DemoService, description: str) -> None:
    print(description, flush=True)
    deadline = monotonic() + _PHASE_SECONDS
    while monotonic() < deadline:
        service.serve_requests()
        sleep(SERVE_INTERVAL_SECONDS)
