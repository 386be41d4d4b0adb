"""The history topic: past policies and estimators, and the verdicts that workers gave in shadow mode."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Literal, Self

import msgspec
import numpy as np

from trimtab.broker.cluster import ClusterClient
from trimtab.columnar.hashing import hash_ids
from trimtab.columnar.table import Array, decode_msgpack
from trimtab.guard.subscription import PolicySubscription
from trimtab.protocol.policy import Policy, PolicyBundle
from trimtab.protocol.topics import Topics, build_record_key

_INITIAL_TAIL_RECORD_COUNT = 2_000
_TAIL_GROWTH_FACTOR = 8


class ShadowVerdicts(msgspec.Struct, frozen=True, rename={"policy_indices": "policies"}):
    """Shadow verdicts as columns. They cannot be recomputed later, since each depends on the rejections before it."""

    format: Literal[1]
    keys: Array  # Hashes of the request ids.
    reasons: Array
    policy_indices: Array  # Into `policy_versions`.
    policy_versions: list[int]
    tags: Array | None = None  # The low 16 bits of each content hash. They tell apart the predictions of one id.

    @classmethod
    def from_columns(cls, ids: Array, reasons: Array, policy_versions: Array, content_hashes: Array) -> Self:
        unique_versions, policy_indices = np.unique(policy_versions, return_inverse=True)
        return cls(
            format=1,
            keys=hash_ids(ids),
            reasons=reasons,
            policy_indices=policy_indices.astype(np.uint16),
            policy_versions=unique_versions.tolist(),
            tags=content_hashes.astype(np.uint16),
        )


def build_verdicts_key(model: str) -> bytes:
    return f"{model}/verdicts".encode()


def read_expanding_tails(cluster: ClusterClient, topic: str, model: str) -> Iterator[Iterator[Any]]:
    """Yield ever longer tails of the model's partition, ending with all of it, so that recent records are found fast.

    Each tail is an iterator of records, oldest first.
    """
    with cluster.open_reader([topic], model) as reader:
        record_count, is_at_start = _INITIAL_TAIL_RECORD_COUNT, False
        while not is_at_start:
            is_at_start = reader.seek_from_end(record_count)
            record_count *= _TAIL_GROWTH_FACTOR
            yield reader.read_to_end()


def read_latest_policies(
    cluster: ClusterClient, topics: Topics, model: str, version: str | None, max_count: int, include_all: bool
) -> list[Policy]:
    """Return the last `max_count` policies of one model version, or of all if `version` is None, oldest first.

    Without `include_all`, policies that change neither the estimator nor the kind of reason are left out.
    """
    latest_policies: deque[Policy] = deque()
    for records in read_expanding_tails(cluster, topics.history, model):
        policies = (policy for policy in _decode_policies(records, model) if version in (None, policy.model_version))
        # One extra, because the first policy of a tail counts as a change even if it is not one.
        latest_policies = deque(policies if include_all else _select_changes(policies), maxlen=max_count + 1)
        if len(latest_policies) > max_count:
            break
    return list(latest_policies)[-max_count:]


def read_policies_from(
    cluster: ClusterClient, topics: Topics, model: str, policy_versions: Array, seek_time: float | None
) -> Iterator[Policy]:
    """Yield the model's policies in order, from no later than the first of the sorted `policy_versions`.

    Reading begins at `seek_time`, in Unix seconds, unless that policy is older.
    """
    if not len(policy_versions):
        return
    with cluster.open_reader([topics.history], model) as reader:
        if seek_time and reader.seek_to_time(seek_time):
            first_policy = next(_decode_policies(reader.read_to_end(), model), None)
            reader.seek_to_time(seek_time if first_policy and first_policy.version <= policy_versions[0] else 0)
        yield from _decode_policies(reader.read_to_end(), model)


def _decode_policies(records: Iterable[Any], model: str) -> Iterator[Policy]:
    """Yield the model's policies, without those that a former owner published too late for any guard to use."""
    highest_policy_versions: dict[str, int] = {}  # By model version.
    for record in records:
        if record.key.startswith(build_record_key(model, "policy")):
            policy = msgspec.json.decode(record.value, type=Policy)
            if policy.version > highest_policy_versions.get(policy.model_version, 0):
                highest_policy_versions[policy.model_version] = policy.version
                yield policy


def _select_changes(policies: Iterable[Policy]) -> Iterator[Policy]:
    """Yield each policy with a new estimator or a new kind of reason, and the last policy."""
    last_signatures: dict[str, tuple[str, str]] = {}  # By model version.
    skipped_policy = None
    for policy in policies:
        signature = policy.estimator_id, policy.reason_kind
        if last_signatures.get(policy.model_version) == signature:
            skipped_policy = policy
        else:
            last_signatures[policy.model_version], skipped_policy = signature, None
            yield policy
    if skipped_policy:
        yield skipped_policy


def find_bundle(cluster: ClusterClient, topics: Topics, model: str, policy_version: int) -> PolicyBundle | None:
    """Return the policy `policy_version` with its estimator, or None if the topic does not retain both."""
    estimator_prefix, policy_prefix = build_record_key(model, "estimator"), build_record_key(model, "policy")
    for records in read_expanding_tails(cluster, topics.history, model):
        subscriptions: dict[bytes, PolicySubscription] = {}
        for record in records:
            # The substring test avoids decoding most policies.
            is_candidate = record.key.startswith(policy_prefix) and str(policy_version).encode() in record.value
            if is_candidate or record.key.startswith(estimator_prefix):
                version = record.key.split(b"/", 2)[2]
                subscription = subscriptions.setdefault(version, PolicySubscription(model, version.decode()))
                if not is_candidate or msgspec.json.decode(record.value, type=Policy).version == policy_version:
                    subscription.read_records([(record.key, record.value)])
                if bundle := subscription.take_bundle():
                    return bundle
    return None


def find_shadow_verdict(
    cluster: ClusterClient, topics: Topics, model: str, request_id: bytes, content_hash: int = 0
) -> tuple[int, int] | None:
    """Return the reason code and the policy version of a request's shadow verdict, or None if none is retained.

    `content_hash` selects among several predictions with that id. It is not needed for an id's only one.
    """
    id_hash, record_key = hash_ids(np.array([request_id])), build_verdicts_key(model)
    for records in read_expanding_tails(cluster, topics.history, model):
        verdict_by_tag: dict[int | None, tuple[int, int]] = {}
        for record in records:  # The last match is used, because a block is evaluated again after a crash.
            if record.key == record_key and id_hash.tobytes() in record.value:
                verdicts = decode_msgpack(record.value, ShadowVerdicts)
                for row_index in np.flatnonzero(verdicts.keys == id_hash).tolist():
                    policy_version = verdicts.policy_versions[verdicts.policy_indices[row_index]]
                    row_tag = None if verdicts.tags is None else int(verdicts.tags[row_index])
                    verdict_by_tag[row_tag] = int(verdicts.reasons[row_index]), policy_version
        only_verdict = next(iter(verdict_by_tag.values())) if len(verdict_by_tag) == 1 else None
        if verdict := verdict_by_tag.get(content_hash % 2**16, only_verdict):
            return verdict
    return None


def read_current_bundle(cluster: ClusterClient, topics: Topics, model: str, version: str) -> PolicyBundle | None:
    """Return the policy and estimator that a guard of this model version would use now, or None if there is none."""
    subscription = PolicySubscription(model, version)
    with cluster.open_reader([topics.policies], model) as reader:
        subscription.read_records((record.key, record.value) for record in reader.read_to_end())
    return subscription.take_bundle()
