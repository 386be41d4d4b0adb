"""`trimtab replay`."""

import argparse
from collections.abc import Mapping
from pathlib import Path

lazy from msgspec import to_builtins
lazy from msgspec.structs import replace

from trimtab.cli.assignments import add_set_option, build_tables, merge_tables, parse_assignments
from trimtab.cli.options import DEFAULT_CONFIG_PATH, TASK_NAMES, Subparsers, add_command
from trimtab.cli.progress import open_progress_bar
from trimtab.cli.signals import exit_on_sigterm
from trimtab.cli.time_range import resolve_time_range
from trimtab.errors import ConfigError
lazy from trimtab.config import Config, ModelConfig, convert_config, load_config, parse_config
lazy from trimtab.outputs.text import format_status
lazy from trimtab.protocol.topics import validate_model_name
lazy from trimtab.replay.column_overrides import ColumnOverrides
lazy from trimtab.replay.file_source import FileSource
lazy from trimtab.replay.runner import run_replay
lazy from trimtab.replay.source import ReplaySource
lazy from trimtab.replay.topic_source import TopicSource

_HELP_BY_SETTING = frozendict(
    target_rejection="the share of requests to send to the fallback in normal operation; default: 0.1",
    max_risk=(
        "the largest share of bad predictions among accepted ones; 1 tunes for the rejection rate only; "
        "default: twice the reference's"
    ),
    max_rejection="the largest share of requests that the fallback can handle; default: three times the target",
    max_class_rejection="the largest share of one class's predictions to reject; default: 0.5, or the target if higher",
    positive_class="of two classes, the one that precision and recall describe; default: inferred",
    decision_threshold="if the prediction is a score, the lowest that predicts its class; default: 0.5",
    categorical_features="features whose numbers are codes, separated by commas; default: those with leading zeros",
    metrics_window="the window of metrics.csv: a number of predictions, or a duration such as 1h; default: by traffic",
    label_window="how long a prediction waits for its label; default: 7d",
    coverage="the target coverage of intervals and class sets; default: 0.9",
    estimator="auto, learned, weighted, reported, euclidean or mahalanobis; default: auto",
    task=f"{' or '.join(TASK_NAMES)}; default: inferred",
    tolerance="the largest error that is not a bad prediction; default: the reference's 90th percentile",
    relative_tolerance="like --tolerance, as a share of the label, such as 0.2",
    default_label="the label of a prediction that gets none within --label-window; default: none",
    latency_budget="the time that the estimator `auto` may use for each request; default: 20us",
    segments="a feature; the rejection rate and the coverage are held for each of its values",
    audit="the share of otherwise rejected requests to serve anyway; default: 0",
    max_width="reject intervals wider than this, instead of holding a rejection rate",
    max_relative_width="like --max-width, as a share of the prediction",
    distance_percentile="reject inputs whose distance exceeds this percentile of the labeled inputs' distances",
    adapt="false freezes the policy at plain split conformal prediction; default: true",
)
_HELP_BY_COLUMN_OPTION = frozendict(
    id_column="in both files; default: id, or else the row number",
    timestamp_column="in both files; default: timestamp, or else row order",
    prediction_column="",
    label_column="",
    label_id_column="in the file of labels, if it differs from --id-column",
    label_timestamp_column="in the file of labels, if it differs from --timestamp-column",
    model_version_column="",
    uncertainty_column="",
    feature_columns="separated by commas; default: all other columns",
)
_OUTPUT_FILE_STEMS = ("decisions", "alerts", "policy", "status", "report", "metrics")


def register_command(commands: Subparsers) -> None:
    parser = add_command(commands, "replay", "show what trimtab would have done, from log files or past Kafka records")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--predictions", type=Path, metavar="FILE", help="CSV, JSON Lines or Parquet: a file, or a directory of them"
    )
    source.add_argument(
        "--since", metavar="TIME", help="read the model's topics from: earliest, a timestamp, or an age such as 12h"
    )
    parser.add_argument("--until", metavar="TIME", help="requires --since; default: the end of the topics")
    parser.add_argument("--labels", type=Path, metavar="FILE")
    parser.add_argument("--reference", type=Path, metavar="FILE", help="default: the first rows")
    parser.add_argument("--out", type=Path, default=Path("out"), metavar="DIR", help="default: out")
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="read the model's settings and mapping from this trimtab.toml"
    )
    parser.add_argument("--model", metavar="NAME", help="the model's name in the configuration and in the output")
    columns = _add_option_group(parser, "column names", "NAME", _HELP_BY_COLUMN_OPTION)
    columns.add_argument(
        "--probability-column",
        action="append",
        default=[],
        metavar="[CLASS=]NAME",
        help="the probability of CLASS, by default the positive one; repeat it for several classes, or give a prefix "
        "such as 'prob_*'; default: p_<class>",
    )
    _add_option_group(parser, "settings", "X", _HELP_BY_SETTING)
    add_set_option(parser, "harm_lasts=1m or predictions.fallback=backup")
    parser.set_defaults(run_command=run_command)


def _add_option_group(
    parser: argparse.ArgumentParser, title: str, metavar: str, help_by_option: Mapping[str, str]
) -> argparse._ArgumentGroup:
    group = parser.add_argument_group(title)
    for option, help_text in help_by_option.items():
        group.add_argument(f"--{option.replace('_', '-')}", metavar=metavar, help=help_text)
    return group


def run_command(options: argparse.Namespace) -> None:
    model_name, config = _load_model_config(options)
    config = _apply_overrides(config, model_name, options)
    model = config.models[model_name]
    reference_path = options.reference or (Path(model.reference) if model.reference else None)
    if options.since:
        source = _create_topic_source(options, config, model, reference_path)
    else:
        source = _create_file_source(options, model, reference_path)
    with exit_on_sigterm(), open_progress_bar("Replaying events") as report_progress:
        status = run_replay(model_name, model.settings, source, options.out, report_progress)
    file_names = sorted(path.name for path in options.out.iterdir() if path.stem in _OUTPUT_FILE_STEMS)
    print(f"{format_status(status)}\n\nWrote {', '.join(file_names)} to {options.out}.")


def _load_model_config(options: argparse.Namespace) -> tuple[str, Config]:
    """Return the name of the model to replay, and a configuration that has only that model."""
    if path := options.config or (options.since and DEFAULT_CONFIG_PATH):
        config = load_config(path)
        model_name = options.model or (next(iter(config.models)) if len(config.models) == 1 else None)
        if model_name not in config.models:
            model_names = ", ".join(config.models) or "it has none"
            raise ConfigError(f"choose one of the models in {path} with --model: {model_names}")
        return model_name, replace(config, models={model_name: config.models[model_name]})
    try:
        model_name = validate_model_name(options.model or "model")
    except ValueError as error:
        raise ConfigError(error) from error
    return model_name, Config(models={model_name: ModelConfig()})


def _apply_overrides(config: Config, model_name: str, options: argparse.Namespace) -> Config:
    """Return `config` with the settings of the flags and of --set."""
    settings = {key: value for key in _HELP_BY_SETTING if (value := getattr(options, key)) is not None}
    if names := settings.get("categorical_features"):
        settings["categorical_features"] = [name.strip() for name in names.split(",")]
    global_tables, model_table = build_tables(settings | parse_assignments(options.set), Path())
    model = convert_config(merge_tables(to_builtins(config.models[model_name]), model_table), ModelConfig)
    config = parse_config(merge_tables(to_builtins(replace(config, models={})), global_tables), Path())
    return replace(config, models={model_name: model})


def _create_topic_source(
    options: argparse.Namespace, config: Config, model: ModelConfig, reference_path: Path | None
) -> ReplaySource:
    if (
        options.labels
        or options.probability_column
        or any(getattr(options, option) for option in _HELP_BY_COLUMN_OPTION)
    ):
        raise ConfigError("--labels and the column flags are for files. They cannot be used with --since.")
    if not config.get_source_topics():
        raise ConfigError("--since reads the model's topics, but its configuration names no topic.")
    time_range = resolve_time_range(options)
    until = time_range.until if options.until else None
    return TopicSource(config, model.build_bindings(), max(time_range.since, 0.0), until, reference_path)


def _create_file_source(options: argparse.Namespace, model: ModelConfig, reference_path: Path | None) -> ReplaySource:
    if options.until:
        raise ConfigError("--until requires --since. It cannot be used with --predictions.")
    column_overrides = {
        option.removesuffix("_column"): name for option in _HELP_BY_COLUMN_OPTION if (name := getattr(options, option))
    }
    overrides = ColumnOverrides.from_flags(column_overrides, options.probability_column)
    return FileSource(options.predictions, options.labels, reference_path, model.build_bindings(), overrides)
