"""Find the keys that a model no longer uses on the policy topic and the thresholds topic."""

from collections.abc import Collection, Mapping

import msgspec

from trimtab.agents.delivery import Message
from trimtab.agents.setup import WorkerSetup
from trimtab.connection.client import get_model_partition
from trimtab.protocol.policy import FeatureNaming
from trimtab.protocol.topics import READY_KEY, Topics, build_record_key


def build_thresholds_key(model: str, version: str) -> bytes:
    return (f"{model}/{version}" if version else model).encode()


def list_version_keys(topics: Topics, model: str, version: str) -> list[tuple[str, bytes]]:
    """Return the topic and the key of each record that a model version has on a compacted topic."""
    return [
        (topics.policies, build_record_key(model, "policy", version)),
        (topics.policies, build_record_key(model, "estimator", version)),
        (topics.thresholds, build_thresholds_key(model, version)),
    ]


def find_unused_keys(setup: WorkerSetup, versions_by_model: Mapping[str, Collection[str] | None]) -> list[Message]:
    """Read both topics, and return a tombstone for each key of these models that their versions do not use.

    None stands for a removed model. It keeps only a naming that excludes features, for any guard that still runs.
    The topics can hold keys that no checkpoint lists any more.
    """
    kafka = setup.config.kafka
    topics, used_keys = kafka.topics, {(kafka.topics.policies, READY_KEY)}
    for model, versions in versions_by_model.items():
        if versions is not None:
            used_keys.update((topics.policies, build_record_key(model, kind)) for kind in ("naming", "alerts"))
            used_keys.update(key for version in versions for key in list_version_keys(topics, model, version))
    naming_keys = {(topics.policies, build_record_key(model, "naming")) for model in versions_by_model}
    partition_count = setup.partition_counts[topics.policies]
    model_by_partition = {get_model_partition(model, partition_count): model for model in versions_by_model}
    tombstones: dict[tuple[str, bytes], Message] = {}
    for partition_model in model_by_partition.values():
        with kafka.create_cluster_client().open_reader([topics.policies, topics.thresholds], partition_model) as reader:
            for record in reader.read_to_end():
                key = record.topic, record.key or b""
                if record.value is None or (key in naming_keys and _excludes_features(record.value)):
                    tombstones.pop(key, None)
                elif key not in used_keys and key[1].partition(b"/")[0].decode(errors="replace") in versions_by_model:
                    tombstones[key] = Message(record.topic, record.key, None, record.partition)
    return list(tombstones.values())


def _excludes_features(encoded_naming: bytes) -> bool:
    try:
        return bool(msgspec.json.decode(encoded_naming, type=FeatureNaming).excluded)
    except msgspec.DecodeError:
        return False
