"""The demo's four phases. Each ends when the topics and metrics show its expected result, or fails with a timeout."""

from collections.abc import Callable
from time import monotonic, sleep

import msgspec

from trimtab.broker.cluster import TopicReader
from trimtab.demo.metrics import DemoMetrics, scrape_metrics
from trimtab.demo.service import LABEL_DELAY_SECONDS, REQUESTS_PER_SECOND, SERVE_INTERVAL_SECONDS, DemoService
from trimtab.demo.view import TerminalView
from trimtab.demo.worker import DemoWorker
from trimtab.errors import TrimtabError
from trimtab.outputs.text import format_optional_percent
from trimtab.protocol.topics import Topics
from trimtab.status import Alert

_WAIT_TIMEOUT_SECONDS = 45.0
_SCRAPE_INTERVAL_SECONDS = 0.5
_POLL_TIMEOUT_SECONDS = 0.01


def wait_until(description: str, condition: Callable[[], object], worker: DemoWorker) -> None:
    """Poll `condition` until it is true. Raises TrimtabError on a timeout, or if the worker exits."""
    deadline = monotonic() + _WAIT_TIMEOUT_SECONDS
    while not condition():
        worker.require_running()
        if monotonic() > deadline:
            raise TrimtabError(f"the demo timed out after {_WAIT_TIMEOUT_SECONDS:.0f} s, waiting for {description}.")
        sleep(SERVE_INTERVAL_SECONDS)


class DemoScenario:
    """Changes the service's traffic, and prints the worker's response. `reader` reads alerts and retrain triggers."""

    def __init__(
        self, service: DemoService, worker: DemoWorker, reader: TopicReader, topics: Topics, view: TerminalView
    ) -> None:
        self._service = service
        self._worker = worker
        self._reader = reader
        self._topics = topics
        self._view = view
        self._metrics = DemoMetrics(version=service.version)
        self._scraped_at = 0.0
        self._peak_rejection_rate = 0.0  # In the current phase.
        self._trigger_count = 0
        self._resolved_alert_kinds: set[str] = set()

    def run_phases(self) -> None:
        self._run_steady_phase()
        self._run_drift_phase()
        self._run_degradation_phase()
        self._run_retraining_phase()

    def _run_steady_phase(self) -> None:
        self._start_phase(
            "1. Steady traffic",
            f"A model predicts delivery times for {REQUESTS_PER_SECOND} orders a second. Its guard sends the least "
            f"certain orders to the fallback, a route planner. The labels arrive {LABEL_DELAY_SECONDS:.0f} s later.",
        )
        self._serve_until("the target rejection rate", self._is_near_target, min_seconds=9)
        self._view.print_message(
            f"The guard rejects {format_optional_percent(self._metrics.rejection_rate)} of requests. "
            f"The target is {format_optional_percent(self._metrics.target_rejection)}.",
            "bold",
        )

    def _run_drift_phase(self) -> None:
        self._start_phase(
            "2. Drift without degradation",
            "Prices triple. These prices are outside the training data, but they do not affect delivery times.",
        )
        self._service.simulator.basket_value *= 3
        self._serve_until("the rejection rate to rise", lambda: (self._metrics.rejection_rate or 0) > 0.2)
        self._serve_until("the rejection rate to return to its target", self._is_near_target, min_seconds=7)
        self._view.print_message(
            f"The rejection rate rose to {format_optional_percent(self._peak_rejection_rate)}. Then labels showed "
            f"that the model is still accurate, and it fell to {format_optional_percent(self._metrics.rejection_rate)}."
            f" Retrain triggers: {self._trigger_count}.",
            "bold",
        )

    def _run_degradation_phase(self) -> None:
        self._start_phase(
            "3. Drift with degradation",
            "Orders now also come from the suburbs. These distances are outside the training data, and the model's "
            "errors are large.",
        )
        self._service.simulator.suburb_share = 0.5
        self._serve_until("a retrain trigger", lambda: self._trigger_count, min_seconds=14)
        self._view.print_message(
            f"The model is wrong on {format_optional_percent(self._metrics.bad_rate)} of requests. "
            f"The guard rejects {format_optional_percent(self._metrics.rejection_rate)}, "
            f"so only {format_optional_percent(self._metrics.risk)} of the served predictions are wrong.",
            "bold",
        )

    def _run_retraining_phase(self) -> None:
        self._start_phase(
            "4. Retraining", f"The service reads the trigger from {self._topics.retrain} and trains a new version."
        )
        row_count = self._service.retrain_model()
        version = self._service.version
        self._view.print_message(f"Version {version} is trained on the last {row_count:,} deliveries, and is serving.")
        self._serve_until(
            "the new version to recover",
            lambda: "retrain" in self._resolved_alert_kinds and self._is_near_target(),
            min_seconds=12,
        )
        self._view.print_message(
            f"Version {version} has recovered: it is wrong on {format_optional_percent(self._metrics.bad_rate)} of "
            f"requests, and the guard rejects {format_optional_percent(self._metrics.rejection_rate)}. "
            "No threshold was set by hand.",
            "bold green",
        )

    def _start_phase(self, title: str, description: str) -> None:
        self._peak_rejection_rate = 0.0
        self._view.print_phase(title, description)

    def _is_near_target(self) -> bool:
        return self._metrics.is_near_target()

    def _serve_until(self, description: str, condition: Callable[[], object], min_seconds: float = 0) -> None:
        """Serve requests and update the view until `condition` is true and `min_seconds` have passed."""
        earliest_end = monotonic() + min_seconds

        def run_step() -> object:
            self._service.serve_requests()
            if monotonic() - self._scraped_at >= _SCRAPE_INTERVAL_SECONDS:
                self._refresh_metrics()
                self._poll_topics()
            return monotonic() >= earliest_end and condition()

        wait_until(description, run_step, self._worker)

    def _refresh_metrics(self) -> None:
        self._worker.require_running()
        self._scraped_at = monotonic()
        self._metrics = scrape_metrics(self._worker.metrics_url, self._service.version)
        self._peak_rejection_rate = max(self._peak_rejection_rate, self._metrics.rejection_rate or 0)
        self._view.show_metrics(self._metrics)

    def _poll_topics(self) -> None:
        for record in self._reader.poll_records(_POLL_TIMEOUT_SECONDS):
            if record.topic == self._topics.retrain:
                self._trigger_count += 1
                continue
            alert = msgspec.json.decode(record.value, type=Alert)
            self._view.print_alert(alert)
            if alert.state == "resolved":
                self._resolved_alert_kinds.add(alert.kind)
