"""Parses store URLs, and opens their stores. Credentials and endpoints come from the environment.

A directory follows a bucket after "/", and any other name, which may contain "/", after "//".
"""

import pkgutil
import re
from typing import NamedTuple

from llm_core.errors import ModelError
from llm_core.model_files.stores.interface import ModelStore, is_safe_path

DOCKER_CONFIG_VARIABLE = "DOCKER_AUTH_CONFIG"
"""Holds the content of Docker's config.json, as a pull secret does."""

_OCI_PATH_COMPONENT = "[a-z0-9]+([-._]+[a-z0-9]+)*"
OCI_REFERENCE_PATTERN = (
    # As for an image, the first component is a host only with a dot or a port.
    r"[a-z0-9][-a-z0-9]*((\.[a-z0-9][-a-z0-9]*)+(:[0-9]{1,5})?|:[0-9]{1,5})"
    f"(/{_OCI_PATH_COMPONENT})+"
    "(:[A-Za-z0-9_][-A-Za-z0-9_.]{0,127})?(@sha256:[0-9a-f]{64})?"
)

# Each class takes the URL without its scheme. Client libraries are slow to import, so a class is
# imported only when it is used.
_STORE_CLASSES: dict[str, str] = {  # "MODULE:CLASS" by scheme
    "hf": "huggingface:HuggingFaceStore",
    "modelscope": "modelscope:ModelScopeStore",
    "oci": "oci:OciStore",
    "oci+http": "oci:PlainHttpOciStore",
    "s3": "s3:S3Store",
}
_URL_PATTERN = re.compile("[a-z][a-z0-9+]*://")


class StoreLocation(NamedTuple):
    store_url: str
    directory: str  # normalized; "" is the root

    @classmethod
    def from_url(cls, url: str) -> "StoreLocation":
        scheme, _, rest = url.partition("://")
        name, _, path = rest.partition(_get_separator(url))
        if re.match("[^/]*:[^/]*@", name):
            raise ModelError(f"a {scheme}:// URL cannot contain credentials; set them as variables")
        location = cls(f"{scheme}://{name.rstrip('/')}", normalize_subpath(path))
        if location.directory and not is_safe_path(location.directory):
            raise ModelError(f"{path!a} is not a valid directory of {location.store_url}")
        return location

    @property
    def url(self) -> str:
        return _get_separator(self.store_url).join(filter(None, self))


def normalize_subpath(path: str) -> str:
    return "/".join(part for part in path.split("/") if part not in ("", "."))


def is_store_url(source: str) -> bool:
    return bool(_URL_PATTERN.match(source))


def to_store_url(source: str) -> str:
    """Return the URL of `source`, which is a store's URL or a Hugging Face repository."""
    return source if is_store_url(source) else f"hf://{source}"


def has_immutable_revisions(url: str) -> bool:
    """Return whether a listing's revision stays readable after the store's files have changed."""
    return not url.startswith(("s3://", "modelscope://"))


def open_store(url: str) -> ModelStore:
    """Open `SCHEME://NAME`, where NAME is a bucket or a repository. It sends no request."""
    scheme, _, name = url.partition("://")
    if scheme not in _STORE_CLASSES:
        raise ModelError(f"{scheme}:// is not a model store; use {', '.join(_STORE_CLASSES)}")
    store: ModelStore = pkgutil.resolve_name(f"{__package__}.{_STORE_CLASSES[scheme]}")(name)
    return store


def _get_separator(url: str) -> str:
    return "/" if url.startswith("s3://") else "//"
