"""Opens the gateway's listening sockets."""

import socket

from llm_core.http.listener import open_listener

_CLIENT_WRITE_TIMEOUT_SECONDS = 120


def open_gateway_listener(host: str, port: int, setting_names: str) -> socket.socket:
    """Open a listener whose connections time out if the client stops reading.

    Such clients would otherwise occupy a replica and block draining indefinitely.
    """
    lacks_ipv6 = host == "::" and not socket.has_dualstack_ipv6()
    listener = open_listener("0.0.0.0" if lacks_ipv6 else host, port, setting_names)
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):
        listener.setsockopt(socket.IPPROTO_TCP, option, _CLIENT_WRITE_TIMEOUT_SECONDS * 1000)
    return listener
