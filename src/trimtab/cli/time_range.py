"""The options `--since` and `--until`."""

import argparse
from math import inf
from time import time

from trimtab.errors import ConfigError
lazy from trimtab.streams.decoding.timestamps import parse_time_option
lazy from trimtab.streams.time_range import TimeRange


def add_time_range_options(parser: argparse.ArgumentParser, default_since: str = "earliest") -> None:
    parser.add_argument(
        "--since",
        default=default_since,
        metavar="TIME",
        help="use the predictions from this time on: earliest, a date, a timestamp, or an age such as 12h; "
        "default: %(default)s",
    )
    parser.add_argument("--until", metavar="TIME", help="use the predictions before this time; default: no limit")


def resolve_time_range(options: argparse.Namespace) -> TimeRange:
    """Raises ConfigError if `options.since` or `options.until` is not a time, or if the range is empty."""
    now = time()

    def parse_option(flag: str, text: str) -> float:
        try:
            return parse_time_option(text, now)
        except ValueError as error:
            raise ConfigError(f"{flag}: {error}.") from error

    since = parse_option("--since", options.since)
    until = inf if options.until is None else parse_option("--until", options.until)
    if until <= since:
        raise ConfigError(f"--until must be later than --since, got --since {options.since} --until {options.until}.")
    return TimeRange(since or -inf, until)  # "earliest" is 0, and includes times before 1970.
