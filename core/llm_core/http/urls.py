"""Validation of the URLs in settings."""

import re
from urllib.parse import urlsplit

# Any scheme, since browser extensions and desktop apps have their own.
_ORIGIN_PATTERN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(?::([0-9]+))?/?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}


def is_http_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        has_valid_scheme_and_port = url.scheme in ("http", "https") and url.port != 0
        has_host = bool((url.hostname or "").encode("idna"))
    except ValueError:
        return False
    return has_valid_scheme_and_port and has_host and text.isprintable() and " " not in text


def may_contain_secret(url: str) -> bool:
    return "@" in urlsplit(url).netloc or "?" in url or "#" in url


def normalize_origin(text: str) -> str:
    """Return `text` as a browser writes it in the Origin header, or raise ValueError."""
    if not (match := _ORIGIN_PATTERN.fullmatch(text.lower())):
        raise ValueError("not an origin")
    scheme, host, port = match.groups()
    is_default_port = port in (None, _DEFAULT_PORTS.get(scheme))
    return f"{scheme}://{host}" if is_default_port else f"{scheme}://{host}:{port}"
