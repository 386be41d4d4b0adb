"""The HTTP client of a schema registry, with a cache of deserializers."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from http import HTTPStatus
from time import monotonic
from typing import Any

lazy from confluent_kafka.schema_registry import SchemaRegistryClient

from trimtab.connection.security import Credentials, read_secret
from trimtab.errors import ConfigError, RegistryError
from trimtab.streams.formats.format import MAX_CAUSE_LENGTH, SkipCause, Unreadable
from trimtab.streams.formats.registry import Deserializer, SchemaId
lazy from trimtab.streams.formats.schemas import DESERIALIZER_FACTORIES

_FORMAT_BY_SCHEMA_TYPE = frozendict(AVRO="avro", PROTOBUF="protobuf", JSON="json-schema")
_SCHEMA_NOT_FOUND_ERROR_CODE = 40403
_PERMANENT_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND, HTTPStatus.UNPROCESSABLE_ENTITY)
_MAX_CACHED_SCHEMA_COUNT = 10_000
_FAILURE_TTL_SECONDS = 60.0
_REQUEST_TIMEOUT_SECONDS = 3

type _CacheKey = tuple[SchemaId, str | None]  # With the subject, because each context has its own ids.


class RegistryConfig(Credentials, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[registry]` table of trimtab.toml."""

    url: str

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"https?://[^\s/@]+\S*", self.url) or "@" in self.url:
            # The message omits the value, which may contain a password.
            raise ValueError(
                'url must have the form "https://registry:8081". Set credentials with username and password_env'
            )

    def build_client_options(self) -> dict[str, Any]:
        """Return the options of `SchemaRegistryClient`. Raises ValueError if a secret cannot be read."""
        options = {
            "url": self.url,
            "timeout": _REQUEST_TIMEOUT_SECONDS,
            "max.retries": 0,
            "basic.auth.user.info": self.password_env and f"{self.username}:{read_secret(self.password_env)}",
            "ssl.ca.location": self.ca_file,
            "ssl.certificate.location": self.cert_file,
            "ssl.key.location": self.key_file,
            "ssl.key.password": self.key_password_env and read_secret(self.key_password_env),
        }
        return {name: value for name, value in options.items() if value is not None}


class _SchemaUnavailable(Exception):
    """The registry works, and has answered that it cannot provide a schema. A retry would have the same result."""


class SchemaRegistry:
    """Fetches schemas by id and caches their deserializers. A missing or unusable schema is cached with a TTL."""

    def __init__(self, config: RegistryConfig) -> None:
        try:
            self._client_options = config.build_client_options()
        except ValueError as error:
            raise ConfigError(f"registry: {error}.") from error
        self._deserializers: dict[_CacheKey, tuple[str, Deserializer]] = {}
        self._failures: dict[_CacheKey, tuple[SkipCause, float]] = {}  # The cause, and its expiry by `monotonic`.

    def get_deserializer(self, schema_id: SchemaId, subject: str | None = None) -> tuple[str, Deserializer]:
        """Return the schema's format name and its deserializer. The registry finds an id's context by `subject`.

        Raises Unreadable if the schema is missing or unusable, and RegistryError if a retry may succeed.
        """
        cache_key = schema_id, subject
        if cache_key not in self._deserializers:
            if failure := self._failures.get(cache_key):
                cause, expiry_time = failure
                if monotonic() < expiry_time:
                    raise Unreadable(cause, cause.kind)
            if len(self._deserializers) + len(self._failures) >= _MAX_CACHED_SCHEMA_COUNT:
                self._deserializers, self._failures = {}, {}
            try:
                self._deserializers[cache_key] = self._load_deserializer(schema_id, subject)
            except Unreadable as error:
                self._failures[cache_key] = error.cause, monotonic() + _FAILURE_TTL_SECONDS
                raise
        return self._deserializers[cache_key]

    def require_access(self) -> None:
        """Raise RegistryError if the registry is unreachable or rejects the credentials."""
        try:
            self._client.get_schema_types()
        except Exception as error:
            raise self._build_registry_error(error) from error

    def _load_deserializer(self, schema_id: SchemaId, subject: str | None) -> tuple[str, Deserializer]:
        try:
            schema, subject = self._find_schema(schema_id, subject)
        except _SchemaUnavailable as error:
            raise Unreadable(f"the registry has no schema {schema_id}", "unknown_schema") from error
        try:
            schema_type, response_format = schema.schema_type or "AVRO", None
            if schema_type == "PROTOBUF":  # Fetch the descriptor, because the .proto text would need a compiler.
                response_format = "serialized"
                schema = self._fetch_schema(schema_id, subject, response_format)
            references: dict[str, str] = {}
            if schema.references:
                self._fetch_references(schema, self._find_context(schema_id, subject), response_format, references)
            format_name = _FORMAT_BY_SCHEMA_TYPE[schema_type]
            return format_name, DESERIALIZER_FACTORIES[schema_type](schema.schema_str, references)
        except RegistryError:
            raise
        except Exception as error:
            detail = str(error) if isinstance(error, _SchemaUnavailable) else type(error).__name__
            message = f"its schema, {schema_id}, cannot be used: {detail}"
            raise Unreadable(message, f"unusable_schema:{detail}") from error

    def _find_schema(self, schema_id: SchemaId, subject: str | None) -> tuple[Any, str | None]:
        """Return the schema, and `subject` if the lookup with it succeeded.

        With a naming strategy other than the topic's name, `subject` may not exist, or may be forbidden.
        """
        if subject and isinstance(schema_id, int):
            try:
                return self._fetch_schema(schema_id, subject), subject
            except _SchemaUnavailable:
                pass
            except RegistryError as error:
                if _get_http_status(error.__cause__) != HTTPStatus.FORBIDDEN:
                    raise
                with suppress(_SchemaUnavailable):  # The schema may then be in a context that is forbidden.
                    return self._fetch_schema(schema_id, None), None
                raise
        return self._fetch_schema(schema_id, None), None

    def _fetch_schema(self, schema_id: SchemaId, subject: str | None, response_format: str | None = None) -> Any:
        with self._translate_errors():
            self._client.clear_caches()  # Its cache ignores the format, and would grow without limit.
            if isinstance(schema_id, int):
                return self._client.get_schema(schema_id, subject, response_format)
            return self._client.get_schema_by_guid(schema_id, response_format)

    def _find_context(self, schema_id: SchemaId, subject: str | None) -> str:
        """Return the prefix, such as ":.prod:", of the context in which the registry found the id, or ""."""
        if subject and isinstance(schema_id, int):
            with suppress(_SchemaUnavailable), self._translate_errors():
                for version in self._client.get_schema_versions(schema_id, subject, deleted=True):
                    return _get_context(version.subject)
        return ""

    def _fetch_references(
        self, schema: Any, context: str, response_format: str | None, references: dict[str, str]
    ) -> None:
        """Add the text of each schema that `schema` depends on to `references`, by name, in dependency order.

        A reference whose subject has no context is in `context`, which is that of `schema`.
        """
        for reference in schema.references or ():
            if reference.name not in references:
                subject = reference.subject if _get_context(reference.subject) else context + reference.subject
                with self._translate_errors():
                    version = self._client.get_version(subject, reference.version, True, response_format)
                self._fetch_references(version.schema, _get_context(subject), response_format, references)
                references[reference.name] = version.schema.schema_str

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise _SchemaUnavailable for a permanent error that concerns one schema, and RegistryError for any other."""
        try:
            yield
        except Exception as error:
            if _get_http_status(error) not in _PERMANENT_STATUSES:
                raise self._build_registry_error(error) from error
            error_code = getattr(error, "error_code", None)
            if error_code != _SCHEMA_NOT_FOUND_ERROR_CODE:
                self.require_access()  # A wrong URL has the same HTTP status as an id above 2**31.
            raise _SchemaUnavailable(f"the registry answered with the error code {error_code}") from error

    def _build_registry_error(self, error: Exception) -> RegistryError:
        detail = str(error)[:MAX_CAUSE_LENGTH] or type(error).__name__  # It may quote a proxy's error page.
        return RegistryError(f"cannot use the schema registry at {self._client_options['url']}: {detail}")

    @cached_property
    def _client(self) -> Any:
        return SchemaRegistryClient(self._client_options)


def _get_http_status(error: BaseException | None) -> int | None:
    return getattr(error, "http_status_code", None)


def _get_context(subject: str) -> str:
    """Return the prefix of a qualified subject, such as ":.prod:", or "" if it has none."""
    match = re.match(r":\.[^:]*:", subject)
    return match[0] if match else ""
