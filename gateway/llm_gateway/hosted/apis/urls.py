"""Builds provider URLs from an entry's `api_base`."""

from collections.abc import Iterable

from yarl import URL


def is_in_domains(url: str, domains: Iterable[str]) -> bool:
    """Whether `url` is HTTPS to one of `domains` or to a subdomain of one."""
    parsed = URL(url)
    host = f".{parsed.host}"
    return parsed.scheme == "https" and any(host.endswith(f".{domain}") for domain in domains)


def is_same_origin(first_url: str, second_url: str) -> bool:
    first, second = URL(first_url), URL(second_url)
    return (first.scheme, first.host, first.port) == (second.scheme, second.host, second.port)


def complete_url(base: str, path: str, route: str = "") -> str:
    """Return the full URL for `base`, which may end with any prefix of the standard `path`.

    A `base` with another path gets `route` appended, unless it already ends with it.
    """
    url = URL(base)
    if f"{path}/".startswith(f"{url.path.rstrip('/')}/"):
        return str(url.with_path(path))
    return base.removesuffix(route) + route


def get_vertex_base_url(base: str, location: str) -> str:
    """Return the Vertex AI base URL: from `base` if it is set, or else from `location`."""
    if base:
        return complete_url(base, "/v1")
    if location == "global":
        return "https://aiplatform.googleapis.com/v1"
    if location in ("us", "eu"):
        return f"https://aiplatform.{location}.rep.googleapis.com/v1"
    return f"https://{location}-aiplatform.googleapis.com/v1"
