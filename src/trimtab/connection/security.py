"""TLS and SASL settings for every client. They refer to secrets by file or variable name, and never contain one."""

import os
import re
import ssl
from pathlib import Path
from typing import Any, Literal, Self, override

import msgspec
from msgspec.structs import replace
lazy from kafka.net.sasl.oauth import AbstractTokenProvider

from trimtab.connection.tokens import (
    FileTokenProvider,
    MskTokenProvider,
    OAuthTokenProvider,
    TokenProvider,
    validate_token_url,
)

_PATH_FIELDS = ("ca_file", "cert_file", "key_file", "token_file")


def read_secret(variable_name: str) -> str:
    """Return the value of an environment variable. Raises ValueError if it is unset or empty."""
    if not (value := os.environ.get(variable_name)):
        raise ValueError(f"the environment variable {variable_name} is not set")
    return value


def _validate_extensions(extensions: dict[str, str]) -> None:
    """Raise ValueError unless the names and values have the syntax of RFC 7628."""
    for name, value in extensions.items():
        if name == "auth" or not re.fullmatch("[A-Za-z]+", name) or not re.fullmatch("[ -~]+", value):
            raise ValueError(
                f"extensions: {name!r} must consist of letters and not be 'auth', and its value must be printable ASCII"
            )


class Credentials(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings that Kafka and a schema registry share."""

    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    key_password_env: str | None = None
    username: str | None = None
    password_env: str | None = None

    def __post_init__(self) -> None:
        for field_name in ("password_env", "key_password_env"):
            variable_name = getattr(self, field_name)
            if variable_name is not None and not variable_name.isidentifier():
                # The message omits the value, which may be the password itself.
                raise ValueError(f"{field_name} must be the name of an environment variable")
        if bool(self.username) != bool(self.password_env):
            raise ValueError("username and password_env must be set together")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")

    def resolve_paths(self, config_directory: Path) -> Self:
        """Return a copy in which `~` is expanded, and relative paths start from `config_directory`."""
        paths = {name: path for name in _PATH_FIELDS if (path := getattr(self, name, None))}
        return replace(self, **{name: str(config_directory / Path(path).expanduser()) for name, path in paths.items()})


class Security(Credentials, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[kafka.security]` table. `tls` defaults to True, so that an omission never sends a password unencrypted."""

    tls: bool = True
    check_hostname: bool = True
    sasl: Literal["plain", "scram-sha-256", "scram-sha-512", "oauthbearer", "aws-msk-iam"] | None = None
    token_url: str | None = None
    scope: str | None = None
    token_file: str | None = None
    extensions: dict[str, str] | None = None
    aws_region: str | None = None

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.tls and (self.ca_file or self.cert_file):
            raise ValueError("ca_file and cert_file cannot be used with tls = false")
        if (self.sasl == "aws-msk-iam") != bool(self.aws_region):
            raise ValueError('sasl = "aws-msk-iam" and aws_region must be set together')
        if self.sasl == "oauthbearer":
            if bool(self.token_file) == bool(self.token_url) or bool(self.token_url) != bool(self.username):
                raise ValueError("oauthbearer needs either token_file, or token_url with username and password_env")
            if self.token_url:
                validate_token_url(self.token_url)
            _validate_extensions(self.extensions or {})
        elif self.token_url or self.token_file or self.scope or self.extensions:
            raise ValueError('token_url, token_file, scope and extensions need sasl = "oauthbearer"')
        elif self.aws_region:
            if self.username or not self.tls:
                raise ValueError("aws-msk-iam needs TLS, and takes no username: it uses the AWS SDK's credentials")
        elif bool(self.sasl) != bool(self.username):
            raise ValueError("sasl, username and password_env must be set together")

    def build_client_options(self) -> dict[str, Any]:
        """Return keywords for kafka-python and aiokafka. Raises ValueError if a file or a secret is missing."""
        transport = "SSL" if self.tls else "PLAINTEXT"
        options: dict[str, Any] = {"security_protocol": f"SASL_{transport}" if self.sasl else transport}
        if self.tls:
            options["ssl_context"] = self._create_ssl_context()
        login = (self.username, read_secret(self.password_env)) if self.username and self.password_env else None
        if token_provider := self._create_token_provider(login):
            AbstractTokenProvider.register(TokenProvider)
            options["sasl_mechanism"], options["sasl_oauth_token_provider"] = "OAUTHBEARER", token_provider
        elif self.sasl and login:
            options["sasl_mechanism"] = self.sasl.upper()
            options["sasl_plain_username"], options["sasl_plain_password"] = login
        return options

    def _create_token_provider(self, login: tuple[str, str] | None) -> TokenProvider | None:
        if self.aws_region:
            return MskTokenProvider(self.aws_region)
        if self.token_file:
            return FileTokenProvider(self.token_file, self.extensions or {})
        if self.token_url and login:
            return OAuthTokenProvider(
                token_url=self.token_url,
                client_credentials=login,
                scope=self.scope,
                ca_file=self.ca_file,
                extensions=self.extensions or {},
            )
        return None

    def _create_ssl_context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise ValueError(f"ca_file {self.ca_file} is not a readable PEM file: {error.strerror}") from error
        context.check_hostname = self.check_hostname
        # This default flag rejects the private certificate authorities that Kafka's own guide creates.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if self.cert_file:
            # With a password of None, OpenSSL would prompt on the terminal.
            password = read_secret(self.key_password_env) if self.key_password_env else ""
            try:
                context.load_cert_chain(self.cert_file, self.key_file, password)
            except OSError as error:
                raise ValueError(
                    f"cannot load cert_file {self.cert_file} and its key: {error.strerror}. Both must be PEM, "
                    "and an encrypted key needs key_password_env"
                ) from error
        return context
