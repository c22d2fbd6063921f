"""Opens a server's port. It imports nothing slow, so a port in use is reported at once."""

import os
import socket

from llm_core.errors import SettingError

_BACKLOG = 2048


def open_listener(host: str, port: int, setting_names: str) -> socket.socket:
    """Bind a listening socket. On failure, the error tells the user to change `setting_names`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError, TypeError) as error:
        error_number = getattr(error, "errno", None) or 0
        reason = os.strerror(error_number) if error_number > 0 else "no such address"
        raise SettingError(
            f"cannot listen on {host}:{port}: {reason}; change {setting_names}"
        ) from None


def get_listener_url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
