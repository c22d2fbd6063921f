"""API keys, from a static list and from a directory of files that may change at any time."""

import asyncio
import functools
import hashlib
import hmac
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from llm_core.errors import SettingError, UnauthorizedError

log = logging.getLogger(__name__)

_RELOAD_INTERVAL_SECONDS = 1


class ApiKeyStore:
    """Maps API keys to their owners. An empty or unreadable directory authenticates nobody."""

    def __init__(
        self, static_keys: Iterable[str] = (), directory: Path | None = None, prefix: str = ""
    ) -> None:
        """Only files named `prefix` plus an owner count, so stores can share `directory`."""
        self.directory, self._prefix = directory, prefix
        self._static_owners = {
            _hash_key(key.encode()): f"key-{n}" for n, key in enumerate(static_keys, 1)
        }
        self._owners = self._static_owners | self._read_directory()
        self._seen_key_hashes = set(self._owners)
        self.is_required = bool(self._static_owners or directory)

    @property
    def owner_names(self) -> set[str]:
        return set(self._owners.values())

    def find_owner(self, authorization: bytes) -> str | None:
        """Return the owner of the key in an Authorization header, or None if it is invalid."""
        if not (key := _parse_bearer_token(authorization)):
            return None
        # Compare fixed-length digests, and all of them, so that timing reveals nothing.
        presented_hash = _hash_key(key)
        owners = [
            name
            for key_hash, name in self._owners.items()
            if hmac.compare_digest(key_hash, presented_hash)
        ]
        return owners[0] if owners else None

    def authenticate(self, authorization: bytes) -> str:
        """Return the key's owner, or raise `UnauthorizedError`."""
        if owner := self.find_owner(authorization):
            return owner
        reason = "the API key is not valid" if authorization else "an API key is needed"
        raise UnauthorizedError(f"{reason}; send the header Authorization: Bearer KEY")

    def is_unknown_key(self, authorization: bytes) -> bool:
        """Return whether the header holds a key that this store has never contained.

        Removed keys count as known, since the directory may be temporarily unreadable.
        """
        key = _parse_bearer_token(authorization)
        return bool(key) and self._seen_key_hashes.isdisjoint(map(_hash_key, [key, *key.split()]))

    async def watch_directory(self) -> None:
        """Reload the key directory periodically, until cancelled."""
        while self.directory:
            await asyncio.sleep(_RELOAD_INTERVAL_SECONDS)
            await asyncio.to_thread(self.reload)

    def reload(self) -> None:
        try:
            owners = self._static_owners | self._read_directory()
        except SettingError as error:
            owners = self._static_owners
            if owners != self._owners:
                log.error("%s; the directory's keys are rejected until it is fixed", error)
        self._seen_key_hashes = self._seen_key_hashes | owners.keys()
        self._owners = owners

    def _read_directory(self) -> dict[bytes, str]:
        if self.directory is None:
            return {}
        try:
            # A Secret volume keeps the kubelet's own data in entries that start with a dot.
            with os.scandir(self.directory) as entries:
                paths = [
                    Path(entry)
                    for entry in entries
                    if entry.name.startswith(self._prefix) and not entry.name.startswith(".")
                ]
            keys = [
                (_get_owner_name(path).removeprefix(self._prefix), _read_key(path))
                for path in sorted(filter(Path.is_file, paths))
            ]
        except OSError as error:
            message = f"API_KEYS_DIR: {error.filename} cannot be read: {error.strerror}"
            raise SettingError(message) from None
        return {_hash_key(key.encode()): owner for owner, key in keys if key}


def derive_key_id(authorization: bytes) -> str:
    """Return a pseudonym for a valid key, which is the same in every process."""
    return _stretch_key(_parse_bearer_token(authorization))


@functools.cache
def _stretch_key(key: bytes) -> str:
    """Hash `key` slowly, so that a server that receives the result cannot brute-force the key."""
    return hashlib.scrypt(key, salt=b"llmservice key id", n=2**12, r=8, p=1, dklen=32).hex()


def _parse_bearer_token(authorization: bytes) -> bytes:
    scheme, _, key = authorization.partition(b" ")
    return key.strip() if scheme.lower() == b"bearer" else b""


def _get_owner_name(path: Path) -> str:
    """Return the file name as valid UTF-8, since it is used as a metric label."""
    return path.name.encode(errors="backslashreplace").decode()


def _read_key(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise SettingError(f"API_KEYS_DIR: {path} is not UTF-8; save it as UTF-8") from None


def _hash_key(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
