"""The schema of trimtab.toml, and its parser."""

import os
import re
import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.inspect import ListType, LiteralType, StructType, Type, UnionType, type_info
from msgspec.structs import asdict, astuple, replace

from trimtab.broker.schema_registry import RegistryConfig, SchemaRegistry
from trimtab.connection.security import Security
from trimtab.errors import ConfigError
from trimtab.protocol.topics import DEFAULT_PREFIX, NAME_PATTERN, Topics, validate_model_name
from trimtab.settings import Settings
from trimtab.streams.decoding.bindings import NO_TOPIC, TopicBinding, resolve_bindings
from trimtab.streams.decoding.mapping import ModelSources, SourceConfig
from trimtab.streams.decoding.timestamps import parse_time_option
from trimtab.streams.formats import FORMATS
lazy from trimtab.broker.cluster import ClusterClient
lazy from trimtab.quality.metrics.registry import validate_objectives


class KafkaConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The table [kafka]. `session_timeout` is in seconds, and `start` is any value of `parse_time_option`."""

    bootstrap_servers: str | list[str] = "localhost:9092"
    prefix: Annotated[str, Meta(pattern=NAME_PATTERN)] = DEFAULT_PREFIX
    partitions: Annotated[int, Meta(ge=1, le=1_000)] = 6
    replication_factor: Annotated[int, Meta(ge=1, le=100)] | None = None
    session_timeout: Annotated[float, Meta(ge=1, le=300)] = 10.0
    dead_letter_content: bool = False
    start: Any = "earliest"
    security: Security | None = None

    def __post_init__(self) -> None:
        parse_time_option(self.start, 0.0)
        for server in self.servers or [""]:
            host, _, port = server.rpartition(":")
            if not (host and port.isdecimal() and 0 < int(port) < 65_536) or "/" in host or "@" in host:
                raise ValueError('bootstrap_servers must be host:port pairs, like "kafka-1:9092,kafka-2:9092"')

    @property
    def servers(self) -> list[str]:
        """`bootstrap_servers` as a list of host:port pairs."""
        configured = self.bootstrap_servers
        entries = configured.split(",") if isinstance(configured, str) else configured
        return [server if ":" in server else f"{server}:9092" for server in map(str.strip, entries) if server]

    @property
    def topics(self) -> Topics:
        return Topics.from_prefix(self.prefix)

    def create_cluster_client(self) -> ClusterClient:
        return ClusterClient(self.servers, self.security)


class MetricsConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65_535)] = 9464


class NotifyConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A webhook's URL is a secret, so the file names the environment variable that holds it."""

    alertmanager: list[str] = []
    alertmanager_url_env: str | None = None
    slack_url_env: str | None = None
    webhook_url_env: str | None = None

    def __post_init__(self) -> None:
        if not all(map(_is_http_url, self.alertmanager)):
            raise ValueError('alertmanager must list URLs, like ["http://localhost:9093"]')
        for key in ("alertmanager_url_env", "slack_url_env", "webhook_url_env"):
            if (name := getattr(self, key)) is not None and not name.isidentifier():
                raise ValueError(f"{key} takes the name of an environment variable, not a URL")

    def resolve_alertmanager_urls(self) -> list[str]:
        """Return the URL of each replica. Raises ConfigError if the variable holds no comma-separated URLs."""
        if not (variable := self.alertmanager_url_env):
            return self.alertmanager
        urls = [url.strip() for url in os.environ.get(variable, "").split(",")]
        if not all(map(_is_http_url, urls)):
            raise ConfigError(f"notify.alertmanager_url_env names {variable}, which is not set to http(s) URLs.")
        return [*self.alertmanager, *urls]

    def resolve_webhook_urls(self) -> dict[str, str]:
        """Return the URL of each configured webhook by destination. Raises ConfigError if a variable holds no URL."""
        urls = {}
        for destination, variable in (("slack", self.slack_url_env), ("webhook", self.webhook_url_env)):
            if variable:
                urls[destination] = os.environ.get(variable, "").strip()
                if not _is_http_url(urls[destination]):
                    raise ConfigError(
                        f"notify.{destination}_url_env names {variable}, which is not set to an http(s) URL."
                    )
        return urls


def _is_http_url(url: str) -> bool:
    return bool(re.fullmatch(r"https?://[^\s/]+\S*", url))


class ModelConfig(Settings, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A table [models.NAME]: the model's settings, the path of its reference, and the sources of its events."""

    reference: str | None = None
    predictions: SourceConfig | list[SourceConfig] = msgspec.field(default_factory=list)
    requests: SourceConfig | list[SourceConfig] | bool | None = None
    labels: SourceConfig | list[SourceConfig] = msgspec.field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.objectives:
            validate_objectives(self)
        self.build_bindings()

    @property
    def settings(self) -> Settings:
        return Settings(**{name: getattr(self, name) for name in Settings.__struct_fields__})

    def build_bindings(self) -> list[TopicBinding]:
        """Resolve the sources against their formats' defaults. Raises ValueError if a mapping is invalid."""
        requests = None if self.requests is None else _list_sources(self.requests)
        return resolve_bindings(ModelSources(_list_sources(self.predictions), requests, _list_sources(self.labels)))


def _list_sources(sources: SourceConfig | list[SourceConfig] | bool) -> list[SourceConfig]:
    """True means one source with the default mapping, and False means no source."""
    if isinstance(sources, bool):
        return [SourceConfig()] if sources else []
    return sources if isinstance(sources, list) else [sources]


class Config(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    kafka: KafkaConfig = KafkaConfig()
    registry: RegistryConfig | None = None
    metrics: MetricsConfig = MetricsConfig()
    notify: NotifyConfig = msgspec.field(default_factory=NotifyConfig)
    models: dict[str, ModelConfig] = {}

    def create_schema_registry(self) -> SchemaRegistry | None:
        return SchemaRegistry(self.registry) if self.registry else None

    def list_secret_variables(self) -> list[str]:
        """Return the environment variables that `registry` and `notify` name."""
        settings = [item for table in (self.registry, self.notify) if table for item in asdict(table).items()]
        return sorted({value for key, value in settings if key.endswith("_env") and value})

    def require_secrets(self) -> None:
        """Raise ConfigError if this process lacks a variable or a file that `registry` or `notify` names."""
        self.notify.resolve_webhook_urls()
        self.notify.resolve_alertmanager_urls()
        if self.registry:
            self.create_schema_registry()  # It sends no request, so an unavailable registry is no error.
            for path in filter(None, (self.registry.ca_file, self.registry.cert_file, self.registry.key_file)):
                if not os.access(path, os.R_OK):
                    raise ConfigError(f"registry: {path} is not a readable file.")

    def get_source_topics(self) -> dict[str, str]:
        """Return the name of a setting for each source topic. Raises ConfigError if a source cannot be read."""
        topics: dict[str, str] = {}
        for name, model in self.models.items():
            for binding in model.build_bindings():
                setting = f"models.{name}.{binding.source_key}"
                if binding.topic == NO_TOPIC:
                    raise ConfigError(f"{setting}.topic is not set.")
                if binding.topic in astuple(self.kafka.topics):
                    raise ConfigError(f"{setting} names {binding.topic}, which trimtab writes to. Change kafka.prefix.")
                if FORMATS[binding.format_name].requires_registry and not self.registry:
                    raise ConfigError(f"{setting} has the format {binding.format_name}, which needs registry.url.")
                topics.setdefault(binding.topic, f"{setting}.topic")
        return topics


class ConfigFile(msgspec.Struct, frozen=True):
    path: Path
    tables: dict[str, Any]  # As they were written, with no defaults and no resolved paths.
    config: Config


def load_config(path: Path) -> Config:
    return load_config_file(path).config


def load_config_file(path: Path) -> ConfigFile:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return ConfigFile(path, tables, parse_config(tables, path.parent))
    except OSError as error:
        raise ConfigError(
            f"cannot read {path}: {error.strerror}. Write one with `trimtab init`, or name one with --config."
        ) from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from error
    except (ValueError, ConfigError) as error:
        raise ConfigError(f"{path}: {error}") from error


def parse_config(table: dict[str, Any], base_directory: Path) -> Config:
    """Validate parsed TOML, and resolve its relative paths against `base_directory`. Raises ConfigError."""
    config = convert_config({key: value for key, value in table.items() if key != "models"}, Config)
    for name, model_table in convert_config(table.get("models", {}), dict[str, Any], "models").items():
        try:
            model = convert_config(model_table, ModelConfig, f"models.{validate_model_name(name)}")
        except ValueError as error:
            raise ConfigError(error) from error
        reference = model.reference and str(base_directory / Path(model.reference).expanduser())
        config.models[name] = replace(model, reference=reference)
    security = config.kafka.security and config.kafka.security.resolve_paths(base_directory)
    registry = config.registry and config.registry.resolve_paths(base_directory)
    return replace(config, kafka=replace(config.kafka, security=security), registry=registry)


def convert_config[T](values: Any, target_type: type[T], key_path: str = "") -> T:
    """Convert `values` to `target_type`. Raises a ConfigError that names the invalid key, prefixed with `key_path`."""
    _reject_unknown_names(values, type_info(target_type), key_path)
    try:
        return msgspec.convert(values, target_type, strict=False)
    except msgspec.ValidationError as error:
        # msgspec gives the location only in its message.
        problem, _, location = str(error).partition(" - at `$.")
        invalid_key = _join_keys(key_path, location.rstrip("`"))
        raise ConfigError(f"{invalid_key}: {problem}" if invalid_key else problem) from error


def _join_keys(*keys: str) -> str:
    return ".".join(filter(None, keys))


def _reject_unknown_names(value: Any, expected_type: Type, key_path: str) -> None:
    """Raise ConfigError for an unknown key or literal value. msgspec's own error would not list the valid ones."""
    if isinstance(expected_type, UnionType) and value is not None:
        for member_type in expected_type.types:
            _reject_unknown_names(value, member_type, key_path)
    elif isinstance(expected_type, ListType) and isinstance(value, list):
        for item in value:
            _reject_unknown_names(item, expected_type.item_type, key_path)
    elif isinstance(expected_type, LiteralType) and value not in expected_type.values:
        raise ConfigError(f"{key_path} cannot be {value!r}. Choose from: {', '.join(map(str, expected_type.values))}.")
    elif isinstance(expected_type, StructType) and isinstance(value, dict):
        field_types = {field.name: field.type for field in expected_type.fields}
        for key, child in value.items():
            child_path = _join_keys(key_path, key)
            if key not in field_types:
                matches = get_close_matches(key.lower(), field_types, n=1, cutoff=0.5)
                hint = f"Did you mean {matches[0]}?" if matches else f"The keys here are: {', '.join(field_types)}."
                raise ConfigError(f"unknown key {child_path}. {hint}")
            _reject_unknown_names(child, field_types[key], child_path)
