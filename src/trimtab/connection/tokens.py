"""Bearer tokens for SASL, from a file, from OAuth's client credentials grant, or from the signer of Amazon MSK."""

import re
import ssl
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from time import monotonic
from typing import override
from urllib.parse import quote_plus, urlencode
lazy from urllib.request import Request, urlopen

import msgspec

_TOKEN_REUSE_FRACTION = 0.75  # Of the token's lifetime.
_MSK_TOKEN_REUSE_SECONDS = 60.0  # The credentials that signed a token can expire before it does.
_REQUEST_TIMEOUT_SECONDS = 10
_MAX_RESPONSE_BYTES = 1_000_000


class _TokenResponse(msgspec.Struct):
    access_token: str
    expires_in: float = 60.0  # Seconds.


def validate_token_url(url: str) -> str:
    """Return `url` if it uses HTTPS, or HTTP to localhost. Otherwise raise ValueError."""
    if not re.match(r"https://[^\s/@]+(/\S*)?\Z|http://(localhost|127\.0\.0\.1)(:\d+)?(/\S*)?\Z", url):
        # The message omits the URL, which may contain a password.
        raise ValueError("token_url must start with https://, because the client secret is sent to it")
    return url


class TokenProvider(ABC):
    """Implements kafka-python's `AbstractTokenProvider`, whose methods are called for each new connection."""

    _source_name: str  # For error messages.

    def __init__(self, extensions: Mapping[str, str]) -> None:
        self._extensions = dict(extensions)
        self._cached_token = ""
        self._refresh_at = 0.0  # On the monotonic clock.

    def token(self) -> str:
        """Raises ValueError if the source provides no token."""
        if monotonic() >= self._refresh_at:
            try:
                self._cached_token, reuse_seconds = self._fetch_token()
            except Exception as error:
                raise ValueError(f"cannot get a token from {self._source_name}: {error}") from None
            self._refresh_at = monotonic() + reuse_seconds
        return self._cached_token

    def extensions(self) -> dict[str, str]:
        return self._extensions

    @abstractmethod
    def _fetch_token(self) -> tuple[str, float]:
        """Return a token, and the number of seconds for which it may be reused."""


class FileTokenProvider(TokenProvider):
    """Reads a file that another process refreshes."""

    _source_name = "token_file"

    def __init__(self, path: str, extensions: Mapping[str, str]) -> None:
        super().__init__(extensions)
        self._path = Path(path)

    @override
    def _fetch_token(self) -> tuple[str, float]:
        return self._path.read_text().strip(), 0.0


class OAuthTokenProvider(TokenProvider):
    """Uses OAuth's client credentials grant. `client_credentials` are the client id and the client secret."""

    _source_name = "token_url"

    def __init__(
        self,
        *,
        token_url: str,
        client_credentials: tuple[str, str],
        scope: str | None,
        ca_file: str | None,
        extensions: Mapping[str, str],
    ) -> None:
        super().__init__(extensions)
        self._token_url, self._client_credentials = token_url, client_credentials
        self._scope, self._ca_file = scope, ca_file

    @override
    def _fetch_token(self) -> tuple[str, float]:
        form = {"grant_type": "client_credentials"} | ({"scope": self._scope} if self._scope else {})
        request = Request(self._token_url, urlencode(form).encode())
        encoded_credentials = b64encode(":".join(map(quote_plus, self._client_credentials)).encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {encoded_credentials}")
        ssl_context = ssl.create_default_context()
        if self._ca_file:  # Added to the system's CAs: the identity provider often has a public certificate.
            ssl_context.load_verify_locations(self._ca_file)
        with urlopen(request, timeout=_REQUEST_TIMEOUT_SECONDS, context=ssl_context) as response:
            body = msgspec.json.decode(response.read(_MAX_RESPONSE_BYTES), type=_TokenResponse, strict=False)
        return body.access_token, _TOKEN_REUSE_FRACTION * body.expires_in


class MskTokenProvider(TokenProvider):
    """Signs a token for Amazon MSK with the credentials that the AWS SDK finds."""

    _source_name = "the AWS signer"

    def __init__(self, region: str) -> None:
        """Raises ValueError if the signer is not installed."""
        super().__init__(extensions={})
        self._region = region
        try:
            self._signer = import_module("aws_msk_iam_sasl_signer.MSKAuthTokenProvider")
        except ImportError as error:
            raise ValueError(
                'sasl = "aws-msk-iam" needs the extra `msk`: install trimtab[msk] or trimtab-guard[msk]'
            ) from error

    @override
    def _fetch_token(self) -> tuple[str, float]:
        try:
            token, _ = self._signer.generate_auth_token(self._region)
        except AttributeError:  # The signer does not check that the SDK has found credentials.
            raise LookupError("no AWS credentials were found") from None
        return token, _MSK_TOKEN_REUSE_SECONDS
