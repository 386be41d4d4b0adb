"""Errors that a user can fix. The command line prints them as one message, with no traceback."""


class TrimtabError(Exception):
    """The message names the cause and, where there is one, the fix."""


class ConfigError(TrimtabError):
    """A setting is invalid."""


class InputError(TrimtabError):
    """A file or a record cannot be parsed."""


class BrokerError(TrimtabError):
    """Kafka is unreachable, or lacks something that trimtab needs."""


class RegistryError(TrimtabError):
    """The schema registry did not respond. The records that need it may be valid."""
