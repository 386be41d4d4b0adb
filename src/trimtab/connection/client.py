"""The partitioning and the options that all of trimtab's kafka-python clients share."""

from typing import Any

lazy from kafka.partitioner.default import murmur2

from trimtab.connection.security import Security


def get_model_partition(model: str, partition_count: int) -> int:
    """Return the partition of all of a model's records: the one that Kafka's default partitioner gives its name."""
    return int(murmur2(model.encode()) & 0x7FFFFFFF) % partition_count


def build_client_options(bootstrap_servers: str | list[str], security: Security | None) -> dict[str, Any]:
    """Return the base keywords for a kafka-python client. Raises ValueError if a file or a secret is missing."""
    return {
        "bootstrap_servers": bootstrap_servers,
        "client_id": "trimtab",
        # Kafka 2.3 to 4 all support this protocol version, and the embedded broker supports no later one.
        "api_version": (2, 3),
        "bootstrap_timeout_ms": 5_000,
        "request_timeout_ms": 10_000,
        "reconnect_backoff_max_ms": 2_000,
        **(security.build_client_options() if security else {}),
    }
