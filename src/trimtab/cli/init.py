"""`trimtab init`."""

import argparse
import sys
import tomllib
from functools import partial
from pathlib import Path
from typing import Any

lazy from msgspec.structs import astuple

from trimtab.cli.assignments import add_set_option, build_tables, parse_assignments
from trimtab.cli.options import DEFAULT_CONFIG_PATH, TASK_NAMES, Subparsers, add_command
from trimtab.cli.prompt import prompt_user
from trimtab.errors import ConfigError
lazy from trimtab.broker.range_reader import open_range_reader
lazy from trimtab.config import parse_config
lazy from trimtab.discovery.config_inference import ConfigBuilder
lazy from trimtab.discovery.config_writer import CONFIG_HEADER, format_config
lazy from trimtab.discovery.init_options import InitOptions, TomlTable
lazy from trimtab.discovery.questions import Question
lazy from trimtab.discovery.sampler import TopicSampler
lazy from trimtab.discovery.topic_catalog import RegistryRequiredError
lazy from trimtab.outputs.text import escape_control_characters, format_labeled_lines
lazy from trimtab.protocol.topics import Topics
lazy from trimtab.streams.inference.description import format_name_list
lazy from trimtab.streams.inference.sample import SampleInference

_KEY_BY_OPTION = frozendict(
    bootstrap_servers="kafka.bootstrap_servers",
    prefix="kafka.prefix",
    registry="registry.url",
    format="predictions.format",
    task="task",
    reference="reference",
)
_MAX_LISTED_TOPIC_COUNT = 20


def register_command(commands: Subparsers) -> None:
    parser = add_command(commands, "init", "sample the topics, and write trimtab.toml")
    parser.add_argument(
        "--bootstrap-servers", default="localhost:9092", metavar="HOST:PORT", help="default: localhost:9092"
    )
    parser.add_argument(
        "--predictions", action="append", default=[], metavar="TOPIC", help="default: search all topics"
    )
    labels = parser.add_mutually_exclusive_group()
    labels.add_argument(
        "--labels", action="append", metavar="TOPIC", help="default: the topic whose ids match the predictions"
    )
    labels.add_argument("--no-labels", dest="labels", action="store_const", const=[], help="there are no labels")
    parser.add_argument(
        "--requests", action="append", default=[], metavar="TOPIC", help="a separate topic that holds the features"
    )
    parser.add_argument("--model", metavar="NAME", help="default: every model that the records name")
    parser.add_argument("--format", metavar="NAME", help="the format of the predictions; default: detected")
    parser.add_argument("--task", choices=TASK_NAMES, help="default: inferred")
    parser.add_argument("--classes", metavar="A,B", help="the class names, in the order of the probabilities")
    parser.add_argument("--reference", metavar="FILE", help="rows from a period when the model was accurate")
    parser.add_argument("--registry", metavar="URL", help="the address of a schema registry")
    parser.add_argument("--prefix", help="the prefix of trimtab's topics")
    add_set_option(parser, "kafka.security.ca_file=ca.pem or predictions.id=meta.request")
    parser.add_argument("--yes", action="store_true", help="do not ask questions; use the most likely answers")
    parser.add_argument(
        "--out", type=Path, default=DEFAULT_CONFIG_PATH, metavar="FILE", help=f"default: {DEFAULT_CONFIG_PATH}"
    )
    parser.add_argument("--force", action="store_true", help="replace the output file if it exists")
    parser.set_defaults(run_command=run_command)


def run_command(options: argparse.Namespace) -> None:
    if options.out.exists() and not options.force:
        raise ConfigError(f"{options.out} exists. Replace it with --force, or name another file with --out.")
    global_tables, model_overrides = build_tables(_collect_settings(options), options.out.parent)
    try:
        models, inferences = _infer_models(options, global_tables, model_overrides)
    except RegistryRequiredError as error:
        if not sys.stdin.isatty() or options.yes:
            raise
        question = Question(f"{error.topic} needs a schema registry. What is its address?", "--registry {}", [])
        global_tables["registry"] = {"url": prompt_user(question, use_default=False)}
        models, inferences = _infer_models(options, global_tables, model_overrides)
    body = format_config(global_tables | {"models": models})
    parse_config(tomllib.loads(body), options.out.parent).get_source_topics()  # Never write an invalid file.
    options.out.write_text(f"{CONFIG_HEADER}\n\n{body}", encoding="utf-8")
    config_flag = "" if options.out == DEFAULT_CONFIG_PATH else f" --config {options.out}"
    print(*map(escape_control_characters, body.splitlines()), sep="\n")
    for name, inference in inferences.items():
        lines = [("task", inference.task_summary), ("features", inference.feature_summary)]
        print(f"\n{format_labeled_lines(name, lines + [('note', note) for note in inference.notes])}")
    print(f"\nWrote {options.out}. Next: trimtab check{config_flag}")


def _collect_settings(options: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that the flags specify, by dotted key."""
    settings = {key: value for option, key in _KEY_BY_OPTION.items() if (value := getattr(options, option))}
    if options.classes:
        settings["classes"] = [name.strip() for name in options.classes.split(",")]
    return settings | parse_assignments(options.set)


def _infer_models(
    options: argparse.Namespace, global_tables: TomlTable, model_overrides: TomlTable
) -> tuple[dict[str, TomlTable], dict[str, SampleInference]]:
    # The placeholder validates `model_overrides` before any topic is read.
    placeholder_models: TomlTable = {options.model or "NAME": {"predictions": {}} | model_overrides}
    config = parse_config(global_tables | {"models": placeholder_models}, options.out.parent)
    cluster = config.kafka.create_cluster_client()
    topics_by_flag = {"--predictions": options.predictions, "--requests": options.requests, "--labels": options.labels}
    cluster.require_topics({topic: flag for flag, topics in topics_by_flag.items() for topic in topics or ()})
    user_topics = _exclude_internal_topics(cluster.list_topics())
    init_options = InitOptions(
        predictions=options.predictions,
        requests=options.requests,
        labels=options.labels,
        model=options.model,
        model_overrides=model_overrides,
    )
    with open_range_reader(cluster) as range_reader:
        sampler = TopicSampler(range_reader, config.create_schema_registry())
        builder = ConfigBuilder(sampler, user_topics, init_options, partial(prompt_user, use_default=options.yes))
        models = builder.infer_models()
    used_topics = parse_config(global_tables | {"models": models}, options.out.parent).get_source_topics()
    unused_topics = [topic for topic in user_topics if topic not in used_topics]
    if unused_topics and not options.predictions:
        topic_list = format_name_list(unused_topics, _MAX_LISTED_TOPIC_COUNT)
        print(f"Skipped topics: {topic_list}. To read one, name it with --predictions.", file=sys.stderr)
    return models, builder.inferences


def _exclude_internal_topics(topics: list[str]) -> list[str]:
    """Remove the topics that start with an underscore, and those of every trimtab deployment."""
    # Every deployment has a `blocks` topic and a `checkpoints` topic with the same prefix.
    prefixes = [prefix for topic in topics if f"{(prefix := topic.removesuffix('blocks'))}checkpoints" in topics]
    trimtab_topics = {topic for prefix in prefixes for topic in astuple(Topics.from_prefix(prefix.rstrip(".")))}
    return [topic for topic in topics if topic not in trimtab_topics and not topic.startswith("_")]
