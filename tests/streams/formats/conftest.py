import time
from functools import cache

import pytest
from producers.messages import FORMATS_REQUIRING_JAVA, SERVER_PACKAGES_DIRECTORY, build_messages, generate_rows
from producers.registry import start_schema_registry
from support.brokers import has_java


@pytest.fixture(scope="package")
def shared_registry():
    with start_schema_registry() as server:
        yield server


@pytest.fixture(scope="package")
def source_rows():
    return generate_rows(1_500, start_timestamp=time.time() - 3_600)  # A broker's retention would delete old records.


@pytest.fixture(scope="package")
def get_messages(source_rows, shared_registry):
    """A cached function from a format name to the messages of `source_rows` and their model table."""

    @cache
    def get_format_messages(format_name):
        if format_name in FORMATS_REQUIRING_JAVA and not has_java():
            pytest.skip("needs Java 25 and Maven, for Kafka Connect's JsonConverter")
        assert SERVER_PACKAGES_DIRECTORY.is_dir(), "run `make test` to install the model servers' serializers"
        return build_messages(format_name, source_rows, shared_registry.url, prefix=f"{format_name}-")

    return get_format_messages
