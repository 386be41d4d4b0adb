"""Read a model's latest checkpoint, which says how its monitor interprets predictions, features and labels."""

from trimtab.agents.checkpoint import restore_partition
from trimtab.broker.cluster import ClusterClient
from trimtab.errors import InputError
from trimtab.monitor.state import MonitorState
from trimtab.protocol.topics import Topics


def read_model_state(cluster: ClusterClient, topics: Topics, model: str) -> MonitorState | None:
    """Return None if the model has no checkpoint yet. Raises InputError if it is set aside and cannot resume.

    Call it before reading the model's blocks, so that they include every label that the state has seen.
    """
    last_values: dict[bytes, bytes] = {}
    with cluster.open_reader([topics.checkpoints], model) as reader:
        for record in reader.read_to_end():
            if record.value is None:
                last_values.pop(record.key, None)
            else:
                last_values[record.key] = record.value
    if not (checkpoint := restore_partition(last_values, only_model=model).checkpoints.get(model)):
        return None
    if checkpoint.failure and not checkpoint.state.get_context():
        raise InputError(f"{model} has no usable checkpoint. {checkpoint.failure.summary}")
    return checkpoint.state
