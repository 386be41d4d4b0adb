"""Turn the Kafka clients' errors into messages that say what to check.

kafka-python has no field for the cause of a failed connection, so this module matches the text that it logs.
"""

import logging
import re
from typing import override

from trimtab.connection.security import Security

_ADVICE_BY_CAUSE_PATTERN = frozendict(
    {
        "mismatch|not valid for": (
            "Use a host name that the broker's certificate lists, or set kafka.security.check_hostname = false."
        ),
        "CERTIFICATE_VERIFY_FAILED": (
            "Set kafka.security.ca_file to the certificate authority that signed the broker's certificate."
        ),
        "BAD_CERTIFICATE|CERTIFICATE_REQUIRED|CERTIFICATE_UNKNOWN": "Check kafka.security.cert_file and key_file.",
        "Sasl|SASL|token": "Check sasl and the credentials under kafka.security.",
    }
)
_DEFAULT_ADVICE = (
    "Check the credentials under kafka.security, and that tls, sasl and cert_file are what this port expects."
)
_EXTENSIONS_ADVICE = "Confluent Cloud needs logicalCluster and identityPoolId in kafka.security.extensions."


class BootstrapFailureHandler(logging.Handler):
    """Keeps the cause of kafka-python's last failed bootstrap.

    A timeout or a disconnection does not replace an earlier cause. A broker that refuses a login also closes the
    connection, and kafka-python discards a response that it reads together with the end of the stream.
    """

    cause = ""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        if str(record.msg).startswith("Bootstrap connection") and isinstance(record.args, tuple):
            cause = str(record.args[1]).rstrip(".")
            if not (self.cause and re.search("Timeout|TimedOut|socket disconnected", cause)):
                self.cause = cause


def format_connection_error(address: str, cause: str, security: Security | None) -> str:
    """Describe a failed bootstrap. `cause` comes from `BootstrapFailureHandler`, and may be empty."""
    problem = f"cannot reach Kafka at {address}."
    if not cause or re.search("ECONNREFUSED|refused|DNS|resolve", cause):
        return f"{problem} Check that it is running and that the address is correct."
    if not security:
        return f"{problem} {cause}. If it needs TLS or SASL, set kafka.security."
    if "socket disconnected" in cause and security.sasl:
        problem = f"{problem} {cause}. A broker closes the connection when it refuses a login."
        lacks_extensions = security.sasl == "oauthbearer" and not security.extensions
        return " ".join([problem, *([_EXTENSIONS_ADVICE] if lacks_extensions else []), _DEFAULT_ADVICE])
    matching_advice = (advice for pattern, advice in _ADVICE_BY_CAUSE_PATTERN.items() if re.search(pattern, cause))
    return f"{problem} {cause}. {next(matching_advice, _DEFAULT_ADVICE)}"


def format_broker_error(address: str, error: Exception) -> str:
    """Describe a failed request of kafka-python or aiokafka. Their error classes have the same names."""
    if "AuthorizationFailed" in type(error).__name__:
        return f"Kafka at {address} refused access: {error}. docs/security.md lists the ACLs that trimtab needs."
    return f"a request to Kafka at {address} failed: {str(error) or type(error).__name__}"
