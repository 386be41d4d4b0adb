"""The content of a version of the group's configuration."""

from hashlib import sha256
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from trimtab.agents.references import LoadedReference, load_references
from trimtab.broker.config_log import ConfigLog, ConfigVersion
from trimtab.columnar.table import decode_msgpack, encode_msgpack
from trimtab.config import Config, ConfigFile, parse_config
from trimtab.errors import ConfigError
from trimtab.protocol.policy import FeatureNaming

_LOCAL_TABLE_NAMES = ("kafka", "metrics")  # Each worker has its own address, login and port.


class SharedConfig(msgspec.Struct, frozen=True):
    """The tables of trimtab.toml that all workers share, as they were written, and the references by model.

    It holds no value of an excluded feature, and `exclude_features` lists hashes of the names.
    """

    tables: dict[str, Any] = {}
    references: dict[str, LoadedReference] = {}

    @classmethod
    def from_file(cls, file: ConfigFile) -> Self:
        """Load the file's references. Raises ConfigError or InputError if it cannot be shared."""
        if any(urlsplit(url).password is not None for url in file.config.notify.alertmanager):
            raise ConfigError(
                "notify.alertmanager has a URL with a password, which would be stored in Kafka. "
                "Put the URL in an environment variable, and name that in notify.alertmanager_url_env."
            )
        tables = {name: table for name, table in file.tables.items() if table and name not in _LOCAL_TABLE_NAMES}
        references = load_references(file.config)
        for model, naming in cls(tables, references).build_namings(file.config).items():
            if naming.excluded:
                model_table = tables["models"][model] | {"exclude_features": naming.excluded}
                tables["models"] = tables["models"] | {model: model_table}
            if model in references:
                references[model] = references[model].remove_excluded_features(naming)
        return cls(tables, references)

    @classmethod
    def from_log(cls, log: ConfigLog, version: ConfigVersion) -> Self:
        """Raises ConfigError if the version's content cannot be read."""
        try:
            return decode_msgpack(log.read_content(version), cls)
        except ValueError as error:
            raise ConfigError(f"this release cannot read configuration version {version.number}: {error}") from error

    def encode_content(self) -> bytes:
        return encode_msgpack(self)

    def compute_content_hash(self) -> str:
        """The hash ignores comments, the order of keys and the paths of references, but not their content."""
        file_hashes = {model: {"reference": reference.file_hash} for model, reference in self.references.items()}
        models = {name: table | file_hashes.get(name, {}) for name, table in self.tables.get("models", {}).items()}
        return sha256(msgspec.msgpack.encode(self.tables | {"models": models}, order="sorted")).hexdigest()

    def build_config(self, local_config: Config, base_directory: Path) -> Config:
        """Combine these tables with a worker's own. Raises ConfigError if this release does not support one of them.

        The relative path of a certificate starts from `base_directory`.
        """
        local_tables = {name: getattr(local_config, name) for name in _LOCAL_TABLE_NAMES}
        return replace(parse_config(self.tables, base_directory), **local_tables)

    def build_namings(self, config: Config) -> dict[str, FeatureNaming]:
        """Return the naming of each model of `config`, which has these tables."""
        feature_orders = {model: list(reference.predictions.features) for model, reference in self.references.items()}
        return {name: model.build_naming(feature_orders.get(name, [])) for name, model in config.models.items()}
