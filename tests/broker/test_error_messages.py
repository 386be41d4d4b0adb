import logging

import pytest

from trimtab.broker.error_messages import BootstrapFailureHandler, format_connection_error
from trimtab.connection.security import Security


def test_refused_login_is_not_replaced_by_a_disconnection():
    handler = BootstrapFailureHandler()
    for cause in ("socket disconnected", "SaslAuthenticationFailedError: no extension", "socket disconnected"):
        handler.emit(logging.makeLogRecord({"msg": "Bootstrap connection to %s failed: %s", "args": ("broker", cause)}))
    assert handler.cause == "SaslAuthenticationFailedError: no extension"


@pytest.mark.parametrize(("extensions", "names_extensions"), [({}, True), ({"logicalCluster": "lkc-1"}, False)])
def test_disconnection_during_a_login_names_the_settings_to_check(extensions, names_extensions):
    security = Security(sasl="oauthbearer", token_file="token", extensions=extensions)
    message = format_connection_error("broker:9092", "KafkaConnectionError: socket disconnected", security)
    assert "refuses a login" in message and "credentials" in message
    assert ("kafka.security.extensions" in message) == names_extensions
