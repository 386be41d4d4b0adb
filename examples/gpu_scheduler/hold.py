"""A critical alert creates a hold: the scheduler uses only its rules until an operator clears the hold.

`python -m examples.gpu_scheduler.hold DIRECTORY` lists the holds, and `--clear REASON` clears them.
"""

import argparse
import logging
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

logger = logging.getLogger(__name__)


class HoldStore:
    """Stores one file per critical alert in `directory`: ID.held, renamed to ID.cleared when it is cleared.

    A hold therefore persists after its alert resolves and after a restart. A cleared alert never creates another.
    """

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory
        self._saved_alert_ids: set[str] = set()
        self._unsaved_reasons: dict[str, str] = {}  # By alert id.

    def update_holds(self, alerts: Iterable[Any]) -> str | None:
        """Save a hold for each new critical alert from `guard.alerts()`. Return an active hold's reason, or None."""
        for alert in alerts:
            if alert.severity == "critical" and alert.id not in self._saved_alert_ids:
                self._unsaved_reasons[alert.id] = f"A critical {alert.kind} alert: {alert.summary}\n"
        try:
            for alert_id, reason in list(self._unsaved_reasons.items()):
                path = self._directory / f"{quote(alert_id, safe='')}.held"
                if not path.with_suffix(".cleared").exists():
                    path.write_text(reason, "utf-8")
                    logger.warning(
                        "Using only the rules until the hold in %s is cleared. %s", self._directory, reason.strip()
                    )
                self._saved_alert_ids.add(alert_id)
                del self._unsaved_reasons[alert_id]
            return next((path.read_text("utf-8").strip() for path in list_hold_files(self._directory)), None)
        except OSError as error:  # Fail safe: treat the error as a hold, and retry the write on the next call.
            return f"The holds cannot be read or saved: {error}."


def list_hold_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if path.suffix == ".held")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples.gpu_scheduler.hold", description="List or clear the holds.")
    parser.add_argument("directory", type=Path, help="the scheduler's hold directory")
    parser.add_argument("--clear", metavar="REASON", help="clear all holds, and store REASON with each")
    options = parser.parse_args(arguments)
    try:
        for path in (hold_paths := list_hold_files(options.directory)):
            reason = path.read_text("utf-8").strip()
            print("".join(filter(str.isprintable, reason)))  # An alert's summary may contain control characters.
            if options.clear:
                log_line = f"Cleared at {datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC: {options.clear}"
                path.rename(path.with_suffix(".cleared")).write_text(f"{reason}\n{log_line}\n", "utf-8")
    except OSError as error:
        parser.exit(1, f"error: {error}\n")
    print("No active holds." if not hold_paths else "Cleared." if options.clear else "To clear, add --clear REASON.")


if __name__ == "__main__":
    main()
