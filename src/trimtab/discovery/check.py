"""`trimtab check`: decode sampled records as a worker would, and report the result and any problems."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trimtab.broker.provisioning import create_missing_topics
from trimtab.broker.range_reader import open_range_reader
from trimtab.broker.topic_checks import find_topic_problems
from trimtab.config import Config, ModelConfig
from trimtab.discovery.config_inference import ConfigBuilder
from trimtab.discovery.config_writer import format_key_lines
from trimtab.discovery.decoded_sample import decode_model_sample
from trimtab.discovery.diagnostics import Diagnostic, diagnose_model
from trimtab.discovery.init_options import SOURCE_KEYS, InitOptions
from trimtab.discovery.sample_summary import summarize_sample
from trimtab.discovery.sampler import TopicSampler
from trimtab.errors import BrokerError, TrimtabError
from trimtab.files.reference import read_reference
from trimtab.protocol.naming import apply_naming

type CheckLine = str | Diagnostic


def check_config(config: Config, record_count: int) -> Iterator[CheckLine]:
    """Yield the report for the cluster and for each model. `record_count` is the sample size for each topic."""
    config.notify.resolve_webhook_urls()
    cluster, registry = config.kafka.create_cluster_client(), config.create_schema_registry()
    cluster.require_topics(config.get_source_topics())
    yield f"Connected to Kafka at {cluster.address}."
    try:
        if missing_topics := create_missing_topics(cluster, config.kafka, validate_only=True):
            yield f"The first worker will create {len(missing_topics)} topics with the prefix {config.kafka.prefix}."
    except BrokerError as error:
        yield Diagnostic(message=str(error), is_error=True)
    for problem in find_topic_problems(cluster, config.kafka.topics):
        yield Diagnostic(message=problem.message, is_error=problem.is_error)
    if registry:
        registry.require_access()
        yield "Connected to the schema registry."
    with open_range_reader(cluster) as range_reader:
        sampler = TopicSampler(range_reader, registry)
        for model_name, model in config.models.items():
            yield f"\n{model_name}"
            yield from check_model(sampler, model_name, model, record_count)


def check_model(sampler: TopicSampler, model_name: str, model: ModelConfig, record_count: int) -> Iterator[CheckLine]:
    """Yield a summary of the sample, then its diagnostics, then a suggested mapping if the mapping has an error."""
    bindings = model.build_bindings()
    reference = read_reference(Path(model.reference), model, bindings) if model.reference else None
    naming = model.build_naming(list(reference[0].features) if reference else [])
    sample = decode_model_sample(sampler, model_name, model, naming, record_count)
    if reference:
        apply_naming(reference[0], naming)
    inference = sample.infer_model(model, reference)
    if not any(binding.source_key == "predictions" for binding in bindings):
        yield "  No topic of predictions is configured, so a guard must send them."
    yield from (f"  {title:<12}{text}" for title, text in summarize_sample(model, sample, inference))
    diagnostics = list(diagnose_model(model_name, model, sample, inference, reference[0] if reference else None))
    yield from diagnostics
    if any(diagnostic.is_error and diagnostic.is_mapping_issue for diagnostic in diagnostics):
        yield from _suggest_mapping(sampler, model_name, model)


def _suggest_mapping(sampler: TopicSampler, model_name: str, model: ModelConfig) -> Iterator[str]:
    """Yield the lines that `trimtab init --yes` would write for the same topics, or nothing if it would fail."""
    bindings = model.build_bindings()
    prediction_topics, request_topics, label_topics = (
        [binding.topic for binding in bindings if binding.source_key == source_key] for source_key in SOURCE_KEYS
    )
    options = InitOptions(
        predictions=prediction_topics,
        requests=[topic for topic in request_topics if topic not in prediction_topics],
        labels=[topic for topic in label_topics if topic not in prediction_topics] or None,
        model=model_name,
    )
    topics = prediction_topics + request_topics + label_topics
    with suppress(TrimtabError, IndexError):  # IndexError: a question has no options.
        (table,) = ConfigBuilder(sampler, topics, options, lambda question: question.options[0]).infer_models().values()
        yield "  Suggested settings, inferred from the records:"
        yield from (f"    {line}" for line in format_key_lines(table))
