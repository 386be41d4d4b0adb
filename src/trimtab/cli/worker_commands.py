"""Send an operator's command through Kafka, and wait for a worker to publish its result."""

from collections.abc import Callable
from time import monotonic

from trimtab.cli.status import require_known_model
from trimtab.errors import BrokerError, InputError
lazy from trimtab.broker.statuses import StatusTable
lazy from trimtab.columnar.table import encode_msgpack
lazy from trimtab.config import KafkaConfig
lazy from trimtab.protocol.blocks import Block, Command
lazy from trimtab.status import COMMAND_SUCCEEDED, ModelStatus

_COMMAND_TIMEOUT_SECONDS = 30.0
_POLL_TIMEOUT_SECONDS = 0.2


def wait_for_status(
    kafka: KafkaConfig,
    model: str,
    is_expected: Callable[[ModelStatus | None], bool],
    timeout_seconds: float,
    start_action: Callable[[], None] = lambda: None,
) -> tuple[bool, ModelStatus | None]:
    """Wait until the model's status, which is None once it is deleted, is the expected one.

    `start_action` is called once the current status has been read. Returns whether it succeeded, and the last status.
    """
    status_table, key = StatusTable(), model.encode()
    with kafka.create_cluster_client().open_reader([kafka.topics.status], model) as reader:
        status = status_table.apply_records(record for record in reader.read_to_end() if record.key == key).get(model)
        start_action()
        deadline = monotonic() + timeout_seconds
        while not is_expected(status) and monotonic() < deadline:
            for record in reader.poll_records(_POLL_TIMEOUT_SECONDS):
                if record.key == key and is_expected(status := status_table.apply_records([record]).get(model)):
                    break
    return is_expected(status), status


def run_worker_command(kafka: KafkaConfig, model: str, command: Command) -> ModelStatus | None:
    """Return the first status with the command's result, or None if the model has been removed.

    Raises InputError if the command failed.
    """
    require_known_model(kafka, model)

    def send_command() -> None:
        record = model, model.encode(), encode_msgpack(Block(format=1, model=model, command=command))
        kafka.create_cluster_client().send_records(kafka.topics.blocks, [record])

    is_answered, status = wait_for_status(
        kafka, model, lambda status: not status or command.id in status.commands, _COMMAND_TIMEOUT_SECONDS, send_command
    )
    if not is_answered:
        raise BrokerError(
            f"no worker answered in {_COMMAND_TIMEOUT_SECONDS:.0f} s. "
            "The command is stored in Kafka, and takes effect when a worker reads it."
        )
    if status and (result := status.commands[command.id]) != COMMAND_SUCCEEDED:
        raise InputError(f"{model}: {result}.")
    return status


def send_worker_command(kafka: KafkaConfig, model: str, command: Command) -> ModelStatus:
    """Return the first status with the command's result. Raises InputError if it failed or the model was removed."""
    if not (status := run_worker_command(kafka, model, command)):
        raise InputError(f"{model} has been removed.")
    return status
