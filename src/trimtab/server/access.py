"""Who may call the server."""

import re
from collections.abc import Mapping
from hmac import compare_digest
from http import HTTPStatus
from ipaddress import ip_address

import msgspec

from trimtab.errors import ConfigError
from trimtab.server.errors import RequestError

TOKEN_VARIABLE = "TRIMTAB_SERVE_TOKEN"
_MIN_TOKEN_LENGTH = 16
_TOKEN_PATTERN = re.compile(r"[!-~]+")
# A web page can point its own DNS name at the loopback address, but not any of these.
_LOCAL_HOST_PATTERN = re.compile(r"(localhost|[0-9.]+|\[[0-9a-f:.]+\])(:[0-9]+)?", re.IGNORECASE)


class AccessControl(msgspec.Struct, frozen=True):
    """With a token, nothing else is checked, since a web page cannot know it."""

    token: bytes | None = None
    allows_any_host: bool = False

    def __repr__(self) -> str:
        return f"AccessControl(has_token={bool(self.token)}, allows_any_host={self.allows_any_host})"

    def authorize_request(self, headers: Mapping[str, str]) -> None:
        """Raises RequestError if the request is not allowed."""
        if self.token:
            scheme, _, token = headers.get("Authorization", "").partition(" ")
            if not compare_digest(token.strip().encode(errors="replace"), self.token) or scheme.lower() != "bearer":
                message = "The header `Authorization` must be `Bearer TOKEN`, with the server's token"
                raise RequestError(HTTPStatus.UNAUTHORIZED, message, {"WWW-Authenticate": "Bearer"})
        elif "Origin" in headers:
            raise RequestError(
                HTTPStatus.FORBIDDEN, "A request with the header `Origin`, as from a browser, is refused"
            )
        elif not self.allows_any_host and not _LOCAL_HOST_PATTERN.fullmatch(headers.get("Host", "localhost")):
            message = "The header `Host` must be localhost or an IP address, unless the server has a token or --no-auth"
            raise RequestError(HTTPStatus.FORBIDDEN, message)


def create_access_control(address: str, environment: Mapping[str, str], is_auth_disabled: bool) -> AccessControl:
    """Return the rules for a server on the IP address `address`. Raises ConfigError if they would be unsafe."""
    if TOKEN_VARIABLE in environment:  # An empty value is a secret that failed to load, not a request for no token.
        token = environment[TOKEN_VARIABLE].strip()
        if is_auth_disabled:
            raise ConfigError(f"--no-auth conflicts with {TOKEN_VARIABLE}. Remove one of them.")
        if len(token) < _MIN_TOKEN_LENGTH or not _TOKEN_PATTERN.fullmatch(token):
            raise ConfigError(
                f"{TOKEN_VARIABLE} must have at least {_MIN_TOKEN_LENGTH} ASCII characters and no spaces. "
                "Generate one with `openssl rand -hex 32`."
            )
        return AccessControl(token.encode())
    if not is_auth_disabled and not ip_address(address).is_loopback:
        raise ConfigError(
            f"other hosts can reach {address}, so set {TOKEN_VARIABLE} to a bearer token. "
            "Pass --no-auth instead if the network or a proxy restricts access."
        )
    return AccessControl(allows_any_host=is_auth_disabled)
