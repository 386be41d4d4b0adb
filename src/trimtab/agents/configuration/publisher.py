"""Validate a configuration against the cluster, and publish it as a new version."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from trimtab.agents.configuration.shared import SharedConfig
from trimtab.broker.config_log import ConfigLog, PublishingCommand, append_version
from trimtab.broker.group_progress import get_end_offsets
from trimtab.config import Config, KafkaConfig
from trimtab.errors import ConfigError, InputError
lazy from trimtab.monitor.reconfigure import create_state
lazy from trimtab.monitor.reference import encode_reference


def validate_config(config: Config, shared: SharedConfig) -> None:
    """Raise TrimtabError if no worker could run `config`, whose references are in `shared`."""
    source_topics = config.get_source_topics()
    for model, reference in shared.references.items():
        try:
            state = create_state(model, config.models[model].settings)
            encode_reference(state, reference.predictions, reference.labels)
        except InputError as error:
            raise InputError(f"the reference of {model}: {error}") from error
    config.kafka.create_cluster_client().require_topics(source_topics)


def read_current_config(log: ConfigLog) -> SharedConfig | None:
    """Return None if the log has no version, or if its current one cannot be read."""
    try:
        return SharedConfig.from_log(log, log.current_version) if log.current_version else None
    except ConfigError:
        return None


def publish_config(kafka: KafkaConfig, log: ConfigLog, shared: SharedConfig, command: PublishingCommand) -> ConfigLog:
    """Append `shared` to the topic that `log` was read from, and return the new log."""
    cluster = kafka.create_cluster_client()
    changed_topics = find_changed_topics(read_current_config(log) or SharedConfig(), shared)
    content, end_offsets = shared.encode_content(), get_end_offsets(cluster, changed_topics)
    return append_version(cluster, kafka.topics.config, content, shared.compute_content_hash(), command, end_offsets)


def find_changed_topics(previous: SharedConfig, current: SharedConfig) -> list[str]:
    """Return the source topics of `previous` that `current` decodes differently or no longer reads."""
    current_inputs = _collect_decoder_inputs(current)
    try:
        previous_inputs = _collect_decoder_inputs(previous)
    except ConfigError:  # A later release published it.
        return sorted(current_inputs)
    return sorted(topic for topic, inputs in previous_inputs.items() if inputs != current_inputs.get(topic))


def _collect_decoder_inputs(shared: SharedConfig) -> dict[str, dict[str, Any]]:
    """Return everything that determines how a record is decoded, by topic and model."""
    config = shared.build_config(Config(), Path())
    namings = shared.build_namings(config)
    inputs: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, model in config.models.items():
        model_inputs = model.predictions, model.requests, model.labels, namings[name], config.registry
        for binding in model.build_bindings():
            inputs[binding.topic][name] = model_inputs
    return inputs
