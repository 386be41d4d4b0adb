"""The limit on open connections."""

from asyncio import Transport
from collections import OrderedDict
from collections.abc import Hashable


class ConnectionTable:
    """Beyond `max_count`, a new connection replaces another, so that stalled clients cannot block a new one.

    Connections with no authorized request can displace at most half of the table, so a client without the token
    cannot disconnect the most active ones.
    """

    def __init__(self, max_count: int) -> None:
        self._max_count = max_count
        # In both, the least recently used is first.
        self._anonymous_transports: OrderedDict[Hashable, Transport] = OrderedDict()
        self._authorized_transports: OrderedDict[Hashable, Transport] = OrderedDict()

    def add_connection(self, key: Hashable, transport: Transport) -> None:
        anonymous, authorized = self._anonymous_transports, self._authorized_transports
        if len(anonymous) + len(authorized) >= self._max_count:
            _, evicted_transport = max(anonymous, authorized, key=len).popitem(last=False)
            evicted_transport.abort()
        anonymous[key] = transport

    def record_authorized_request(self, key: Hashable) -> None:
        if key in self._authorized_transports:
            self._authorized_transports.move_to_end(key)
        elif transport := self._anonymous_transports.pop(key, None):
            self._authorized_transports[key] = transport

    def remove_connection(self, key: Hashable) -> None:
        self._anonymous_transports.pop(key, None)
        self._authorized_transports.pop(key, None)
