"""A bucket of Amazon S3 or a compatible service, configured as the AWS CLI is."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from fnmatch import fnmatch
from functools import cached_property
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from llm_core.errors import ModelError, ModelUnavailableError
from llm_core.model_files.fingerprint import MODULE_DIRECTORY_PATTERN
from llm_core.model_files.stores.content_pin import pin_listing
from llm_core.model_files.stores.http_ranges import (
    CONNECT_TIMEOUT_SECONDS,
    READ_TIMEOUT_SECONDS,
    build_range_headers,
    is_transient_status,
    validate_range,
)
from llm_core.model_files.stores.interface import (
    CHUNK_BYTES,
    MAX_CONNECTIONS,
    MAX_FILES,
    Listing,
    RemoteFile,
    is_safe_path,
)

# COS and OSS reject path-style requests, which are botocore's default for a custom endpoint.
_VIRTUAL_HOST_DOMAINS = (".myqcloud.com", ".tencentcos.cn", ".aliyuncs.com")
_ACCESS_HINT = "check the credentials, and that they allow s3:ListBucket and s3:GetObject"
_HINTS_BY_STATUS = {
    401: _ACCESS_HINT,
    403: _ACCESS_HINT,
    404: "check the name and the endpoint",
    412: "it was overwritten after it was listed",
}


class S3Store:
    def __init__(self, bucket: str) -> None:
        self._bucket = bucket

    @property
    def origin(self) -> str:
        with self._translate_errors(""):
            return f"{self._client.meta.endpoint_url}/{self._bucket}"

    def list_files(self, directories: Sequence[str], revision: str | None = None) -> Listing:
        files: list[RemoteFile] = []
        for directory in sorted(set(directories)):
            prefix = f"{directory}/" if directory else ""
            with self._translate_errors(prefix):
                entries = list(islice(self._list_entries(prefix), MAX_FILES + 1))
            if len(entries) > MAX_FILES:
                raise ModelError(f"s3://{self._bucket}/{prefix} has over {MAX_FILES:,} entries")
            # Consoles create a key that ends in "/" for each directory.
            files += (_parse_object(item) for item in entries if is_safe_path(item.get("Key", "")))
        return pin_listing(files, directories, revision)

    def read_range(self, file: RemoteFile, start: int, stop: int) -> Iterator[bytes]:
        with self._translate_errors(file.path):
            response = self._client.get_object(
                Bucket=self._bucket,
                Key=file.path,
                Range=build_range_headers(start, stop)["Range"],
                IfMatch=file.locator,
            )
            with closing(response["Body"]) as body:
                chunks = body.iter_chunks(CHUNK_BYTES)
                yield from validate_range(chunks, response.get("ContentRange"), file, start, stop)

    def _list_entries(self, prefix: str, *, is_module: bool = False) -> Iterator[dict[str, Any]]:
        """Yield a directory's entries, and its modules'. A whole bucket may hold millions."""
        paginator = self._client.get_paginator("list_objects_v2")
        for page in paginator.paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/"):
            yield from page.get("Contents", ())
            for entry in page.get("CommonPrefixes", ()):
                yield entry
                name = entry["Prefix"].removeprefix(prefix)
                if not is_module and fnmatch(name, MODULE_DIRECTORY_PATTERN):
                    yield from self._list_entries(entry["Prefix"], is_module=True)

    @cached_property
    def _client(self) -> Any:
        return create_client()

    @contextmanager
    def _translate_errors(self, key: str) -> Iterator[None]:
        """Report only error codes and types: botocore's messages may quote a signed request."""
        url = f"s3://{self._bucket}/{key}"
        try:
            yield
        except exceptions.ClientError as error:
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            code = str(error.response.get("Error", {}).get("Code"))[:64]
            cause = f"{error.operation_name} failed for {url} with {status} {code}"
            if is_transient_status(status):
                raise ModelUnavailableError(cause) from None
            hint = _HINTS_BY_STATUS.get(status, "check the endpoint, region and credentials")
            raise ModelError(f"{cause}; {hint}") from None
        except exceptions.ParamValidationError:
            raise ModelError(f"{self._bucket!r} is not a valid bucket name") from None
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            raise ModelUnavailableError(
                f"{url} cannot be reached ({type(error).__name__}); check the endpoint"
            ) from None
        except (exceptions.IncompleteReadError, exceptions.CredentialRetrievalError) as error:
            raise ModelUnavailableError(f"{url} was not read ({type(error).__name__})") from None
        except (exceptions.BotoCoreError, OSError, ValueError) as error:
            raise ModelError(
                f"{url} cannot be read ({type(error).__name__}); check the AWS_* variables"
            ) from None


def create_client() -> Any:
    """Create an S3 client. It is anonymous if the SDK's credential chain finds nothing."""
    session = botocore.session.Session()
    # A Secret that was created from a file often ends in a newline.
    key_id, secret_key, token = (
        os.environ.get(f"AWS_{name}", "").strip()
        for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN")
    )
    if key_id and secret_key:
        session.set_credentials(key_id, secret_key, token or None)
    config = Config(
        signature_version=None if session.get_credentials() else UNSIGNED,
        connect_timeout=CONNECT_TIMEOUT_SECONDS,
        read_timeout=READ_TIMEOUT_SECONDS,
        retries={"mode": "standard"},
        max_pool_connections=MAX_CONNECTIONS,
        response_checksum_validation="when_required",  # an object's checksum is not a range's
    )
    client = session.create_client("s3", config=config)
    if (urlsplit(client.meta.endpoint_url).hostname or "").endswith(_VIRTUAL_HOST_DOMAINS):
        virtual_host_config = config.merge(Config(s3={"addressing_style": "virtual"}))
        return session.create_client("s3", config=virtual_host_config)
    return client


def _parse_object(entry: dict[str, Any]) -> RemoteFile:
    etag = entry["ETag"]
    content_id = "etag:" + etag.strip('"')
    return RemoteFile(entry["Key"], entry["Size"], content_id, etag, entry["LastModified"])
