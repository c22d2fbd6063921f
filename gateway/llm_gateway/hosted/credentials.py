"""Credential sources for provider calls. Each raises SettingError if it has no usable key."""

import asyncio
from pathlib import Path
from typing import Any

import msgspec

from llm_core.errors import SettingError
from llm_gateway.hosted.endpoint import EndpointConfig, validate_api_key

_MAX_KEY_FILE_LENGTH = 64 * 1024
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class ApiKeyCredentials:
    """An entry's API key. `api_key_file` is read on every call, to support key rotation."""

    def __init__(self, endpoint: EndpointConfig) -> None:
        self._endpoint = endpoint

    async def get_key(self) -> str:
        path = self._endpoint.api_key_file
        return await _load_api_key(path) if path else self._endpoint.api_key


class GoogleTokenCredentials(ApiKeyCredentials):
    """An OAuth token for the account in `api_key_file`, or Google's default credentials."""

    def __init__(self, endpoint: EndpointConfig) -> None:
        super().__init__(endpoint)
        self._account_json = ""
        self._credentials: Any = None
        self._refresh_lock = asyncio.Lock()

    async def get_key(self) -> str:
        async with self._refresh_lock:
            return await asyncio.to_thread(self._get_valid_token)

    def _get_valid_token(self) -> str:
        from google.auth.exceptions import GoogleAuthError
        from google.auth.transport.requests import Request

        path = self._endpoint.api_key_file
        account_json = _read_key_file(path) if path else ""
        try:
            if self._credentials is None or account_json != self._account_json:
                self._credentials, self._account_json = (
                    _load_google_credentials(account_json),
                    account_json,
                )
            if not self._credentials.valid:
                self._credentials.refresh(Request())
        except GoogleAuthError as error:
            # The other arguments are full responses, which may contain a token.
            raise SettingError(f"Google gave no token: {error.args[0]}") from None
        return str(self._credentials.token)


async def _load_api_key(path: str) -> str:
    key = await asyncio.to_thread(_read_key_file, path)
    validate_api_key(key, "api_key_file")
    return key


def _load_google_credentials(account_json: str) -> Any:
    import google.auth
    from google.oauth2.service_account import Credentials

    if not account_json:
        return google.auth.default(scopes=_GOOGLE_SCOPES)[0]
    try:
        account_info = msgspec.json.decode(account_json, type=dict[str, str])
        return Credentials.from_service_account_info(account_info, scopes=_GOOGLE_SCOPES)
    except ValueError:
        raise SettingError("api_key_file must hold a service account's JSON key") from None


def _read_key_file(path: str) -> str:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_KEY_FILE_LENGTH + 1)
    except OSError as error:
        raise SettingError(f"api_key_file cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingError("api_key_file is not UTF-8; save it as UTF-8") from None
    if len(text) > _MAX_KEY_FILE_LENGTH:
        raise SettingError(
            f"api_key_file is over {_MAX_KEY_FILE_LENGTH >> 10} KiB; it is not a key"
        )
    if not text.strip():
        raise SettingError("api_key_file is empty")
    return text.strip()
