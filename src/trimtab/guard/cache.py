"""The latest policy on disk, for a service that restarts while Kafka is down."""

import logging
import os
from hashlib import sha256
from pathlib import Path
from tempfile import NamedTemporaryFile

import msgspec

from trimtab.protocol.policy import PolicyBundle
from trimtab.scoring.compiled_policy import PolicyError, read_bundle

log = logging.getLogger("trimtab.guard")


class PolicyCache:
    """One policy file in `directory`, named by a hash of `key_fields`. I/O errors are logged, not raised."""

    def __init__(self, directory: str | Path | None, *key_fields: object) -> None:
        file_name = sha256(repr(key_fields).encode()).hexdigest()[:24] + ".json"
        self.path = Path(directory or _get_default_directory(), file_name)
        self._has_warned = False

    def load_bundle(self) -> tuple[PolicyBundle, float] | None:
        """Return the bundle and the Unix time at which it was received, or None if there is no valid file."""
        try:
            return read_bundle(self.path), self.path.stat().st_mtime
        except FileNotFoundError:
            return None
        except (OSError, PolicyError) as error:
            log.warning("Ignoring the cached policy: %s", error)
            return None

    def save_bundle(self, bundle: PolicyBundle, received_at: float) -> None:
        """Replace the file atomically. `received_at`, a Unix time, is stored as its modification time."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with NamedTemporaryFile(dir=self.path.parent, delete=False) as temporary_file:
                temporary_file.write(msgspec.json.encode(bundle))
            os.utime(temporary_file.name, (received_at, received_at))
            Path(temporary_file.name).replace(self.path)
        except OSError as error:
            if not self._has_warned:
                log.warning(
                    "Cannot cache the policy in %s, so a restart will lose it. "
                    "Set cache_dir to a writable directory. The error: %s",
                    self.path.parent,
                    error,
                )
            self._has_warned = True


def _get_default_directory() -> Path:
    # `Path.expanduser` raises if the user has no home directory.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trimtab")  # noqa: PTH111
