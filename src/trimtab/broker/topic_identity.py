"""Read topic ids (KIP-516), which tell a recreated topic from the deleted one of the same name.

aiokafka's own Metadata request ends at version 5, and ids begin at version 10. This module declares that version.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from aiokafka.client import ConnectionGroup
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Int64, Schema

_METADATA_API_KEY, _METADATA_VERSION = 3, 10
_TEXT = CompactString("utf-8")
_UUID = Schema(("high_bits", Int64), ("low_bits", Int64))
_NODE_IDS = CompactArray(Int32)
_BROKER = Schema(("node_id", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT), tagged_fields=())
_PARTITION = Schema(
    ("error_code", Int16),
    ("index", Int32),
    ("leader_id", Int32),
    ("leader_epoch", Int32),
    ("replicas", _NODE_IDS),
    ("in_sync_replicas", _NODE_IDS),
    ("offline_replicas", _NODE_IDS),
    tagged_fields=(),
)
_TOPIC = Schema(
    ("error_code", Int16),
    ("name", _TEXT),
    ("topic_id", _UUID),
    ("is_internal", Boolean),
    ("partitions", CompactArray(_PARTITION)),
    ("authorized_operations", Int32),
    tagged_fields=(),
)


class TopicIdentity(NamedTuple):
    id: str  # In hexadecimal. It is empty if the broker assigns no ids.
    partition_count: int


def get_topic_id(identities: Mapping[str, TopicIdentity], topic: str) -> str:
    """Return an empty string if the id is unknown."""
    return identities[topic].id if topic in identities else ""


class _MetadataResponse(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = _METADATA_API_KEY, _METADATA_VERSION
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", CompactArray(_BROKER)),
        ("cluster_id", _TEXT),
        ("controller_id", Int32),
        ("topics", CompactArray(_TOPIC)),
        ("authorized_operations", Int32),
        tagged_fields=(),
    )


class _MetadataRequestStruct(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = _METADATA_API_KEY, _METADATA_VERSION, _MetadataResponse
    SCHEMA = Schema(
        ("topics", CompactArray(Schema(("topic_id", _UUID), ("name", _TEXT), tagged_fields=()))),
        ("allow_auto_topic_creation", Boolean),
        ("include_cluster_authorized_operations", Boolean),
        ("include_topic_authorized_operations", Boolean),
        tagged_fields=(),
    )


class _MetadataRequest(Request[_MetadataRequestStruct]):  # type: ignore[misc]
    API_KEY = _METADATA_API_KEY

    def __init__(self, topics: Collection[str]) -> None:
        self._topics = topics

    def build(self, request_struct_class: Any) -> Any:
        return request_struct_class([((0, 0), topic) for topic in self._topics], False, False, False)


async def fetch_topic_identities(client: Any, node_id: int, topics: Collection[str]) -> dict[str, TopicIdentity]:
    """Describe those of `topics` that exist, through an AIOKafkaClient. A broker before Kafka 2.8 describes none."""
    try:
        # On the default connection, the response would wait for that of a pending fetch.
        response = await client.send(node_id, _MetadataRequest(topics), group=ConnectionGroup.COORDINATION)
    except NotImplementedError:
        return {}
    return {
        name: TopicIdentity(_UUID.encode(topic_id).hex() if any(topic_id) else "", len(partitions))
        for error_code, name, topic_id, _, partitions, _ in response.topics
        if not error_code and partitions
    }
