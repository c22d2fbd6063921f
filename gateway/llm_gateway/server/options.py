"""Parses compound flag values. Errors never quote a URL or a key, which may be secret."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from llm_core.contracts.rate_limits import RateLimits, parse_key_limits
from llm_core.errors import SettingError, format_suggestion
from llm_core.http.api_keys import ApiKeyStore
from llm_core.http.urls import is_http_url, may_contain_secret, normalize_origin


def parse_backends(options: Iterable[str]) -> dict[str, list[str]]:
    return {
        name: list(
            dict.fromkeys(parse_base_url(url, f"--backend {name}") for url in urls.split(","))
        )
        for name, urls in _parse_pairs(options, "--backend", "NAME=URL[,URL…]").items()
    }


def parse_fallbacks(
    options: Iterable[str], services: Collection[str], hosted: Collection[str] = ()
) -> dict[str, str]:
    fallbacks = _parse_pairs(options, "--fallback", "NAME=OTHER")
    for name, fallback_name in fallbacks.items():
        if name == fallback_name:
            raise SettingError(f"--fallback: {name} cannot fall back to itself")
        _check_known_name("--fallback: no --backend", name, services)
        _check_known_name(
            "--fallback: no --backend or hosted model", fallback_name, [*services, *hosted]
        )
    return fallbacks


def parse_aliases(
    options: Iterable[str], names: Collection[str], *, has_tenants: bool
) -> dict[str, str]:
    """Parse --alias. Each target must be in `names`, unless it may be a tenant discovered later."""
    aliases = _parse_pairs(options, "--alias", "NAME=MODEL")
    for alias, model in aliases.items():
        if alias in names:
            raise SettingError(f"--alias: {alias} is a model's name already; choose another")
        if not (has_tenants and "/" in model):
            _check_known_name("--alias: no --backend or hosted model", model, names)
    return aliases


def parse_limit_overrides(options: Iterable[str]) -> dict[str, RateLimits]:
    overrides: dict[str, RateLimits] = {}
    for key_name, limits in map(parse_key_limits, options):
        if key_name in overrides:
            raise SettingError("--key-limits names a key twice; separate its limits with commas")
        overrides[key_name] = limits
    return overrides


def load_api_keys(
    key_list: str | None, directory: str | None, environ: Mapping[str, str]
) -> ApiKeyStore:
    """Load the API keys from flags or environment variables.

    A source that is set but empty is an error, so that it cannot disable authentication.
    """
    key_list = environ.get("OPENAI_API_KEYS") if key_list is None else key_list
    directory = environ.get("API_KEYS_DIR") if directory is None else directory
    keys = [key.strip() for key in (key_list or "").split(",") if key.strip()]
    if key_list is not None and not keys:
        raise SettingError("--api-keys or OPENAI_API_KEYS is empty; set a key, or omit it")
    if directory is not None and not directory.strip():
        raise SettingError("--api-keys-dir or API_KEYS_DIR is empty; set a directory, or omit it")
    return ApiKeyStore(keys, Path(directory) if directory else None)


def parse_allowed_origins(option: str | None, environ: Mapping[str, str]) -> list[str]:
    text = environ.get("ALLOWED_ORIGINS", "") if option is None else option
    try:
        return [normalize_origin(item.strip()) for item in text.split(",") if item.strip()]
    except ValueError:
        raise SettingError(
            "--allowed-origins or ALLOWED_ORIGINS takes origins like https://app.example.com, "
            "separated by commas"
        ) from None


def parse_base_url(text: str, setting: str) -> str:
    """Normalize a server's URL. As in client settings, the scheme and `/v1` are optional."""
    text = text.strip()
    text = text if "://" in text else f"http://{text}"
    if not is_http_url(text):
        raise SettingError(f"{setting}: each URL must be like http://HOST:PORT")
    if may_contain_secret(text):
        raise SettingError(f"{setting}: a URL may not hold a password, a query or a #")
    url = urlsplit(text)
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/v1')}"


def _parse_pairs(options: Iterable[str], flag: str, syntax: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for option in options:
        name, _, value = (part.strip() for part in option.partition("="))
        if not (name and value and name.isprintable()) or "://" in name:
            raise SettingError(f"{flag} takes {syntax}")
        if name in pairs:
            raise SettingError(f"{flag} names {name} twice; give it once, as {syntax}")
        pairs[name] = value
    return pairs


def _check_known_name(error_prefix: str, name: str, known_names: Collection[str]) -> None:
    if name not in known_names:
        raise SettingError(f"{error_prefix} is named {name}{format_suggestion(name, known_names)}")
