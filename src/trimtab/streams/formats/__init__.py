"""The registry of topic formats. docs/formats.md describes how to add one."""

from difflib import get_close_matches

from trimtab.streams.formats import cloudevents, connect, debezium, kserve, oip, seldon
from trimtab.streams.formats.format import Format

# `trimtab init` selects the first format that recognizes a topic, so the more specific formats come first.
FORMATS: frozendict[str, Format] = frozendict(
    {
        "kserve": kserve.KSERVE,
        "mlserver": oip.MLSERVER,
        "seldon-v2": oip.SELDON_V2,
        "seldon-v1": seldon.SELDON_V1,
        "cloudevents": cloudevents.CLOUDEVENTS,
        "oip": oip.OIP,
        "oip-protobuf": oip.OIP_PROTOBUF,
        "debezium": debezium.DEBEZIUM,
        "connect": connect.CONNECT,
        "json": Format(),
        # These three are decoded identically: the schema type comes from the registry, and is not in the record.
        "avro": Format(requires_registry=True),
        "protobuf": Format(requires_registry=True),
        "json-schema": Format(requires_registry=True),
    }
)


def suggest_format(unknown_name: str) -> str:
    """Return a sentence that names the most similar format, or all formats if none is similar."""
    similar_names = get_close_matches(unknown_name.lower(), FORMATS, n=1)
    return f"Did you mean {similar_names[0]}?" if similar_names else f"Choose from: {', '.join(FORMATS)}."
