"""A repository on the Hugging Face Hub, or on the mirror that HF_ENDPOINT names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus

from huggingface_hub import HfApi, RepoFile, constants, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from llm_core.errors import LLMServiceError, ModelError, ModelUnavailableError, summarize_exception
from llm_core.model_files.stores.http_ranges import (
    build_range_headers,
    is_transient_status,
    validate_range,
)
from llm_core.model_files.stores.interface import CHUNK_BYTES, Listing, RemoteFile

# HF_HUB_DOWNLOAD_TIMEOUT can raise it, for a mirror that first fetches the file itself.
_TIMEOUT_SECONDS = max(30, constants.HF_HUB_DOWNLOAD_TIMEOUT)
_ACCESS_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


class HuggingFaceStore:
    def __init__(self, repository: str) -> None:
        self._repository = repository
        self.origin = f"{constants.ENDPOINT}/{repository}"

    def list_files(self, directories: Sequence[str], revision: str | None = None) -> Listing:
        hub = HfApi()
        with self._translate_errors():
            info = hub.model_info(self._repository, revision=revision, timeout=_TIMEOUT_SECONDS)
            commit = str(info.sha)
            entries = hub.list_repo_tree(self._repository, recursive=True, revision=commit)
            files = [entry for entry in entries if isinstance(entry, RepoFile)]
        return Listing(
            commit,
            [RemoteFile(file.path, file.size, _get_content_id(file), commit) for file in files],
        )

    def read_range(self, file: RemoteFile, start: int, stop: int) -> Iterator[bytes]:
        url = hf_hub_url(self._repository, file.path, revision=file.locator)
        headers = build_hf_headers() | build_range_headers(start, stop)
        # The client drops the token on a redirect to another host, such as the CDN.
        with (
            self._translate_errors(),
            get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS) as response,
        ):
            if response.is_error:  # the client's own error would contain the signed URL
                raise self._build_error(
                    f"status {response.status_code} for {file.path}", response.status_code
                )
            content_range = response.headers.get("Content-Range")
            yield from validate_range(
                response.iter_bytes(CHUNK_BYTES), content_range, file, start, stop
            )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except LLMServiceError:
            raise
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            status = getattr(getattr(error, "response", None), "status_code", None)
            raise self._build_error(summarize_exception(error), status) from None

    def _build_error(self, cause: str, status: int | None) -> LLMServiceError:
        message = f"the hub did not provide {self._repository}: {cause}"
        if status in _ACCESS_STATUSES:
            return ModelError(f"{message}; a private or gated repository needs a token (HF_TOKEN)")
        is_transient = status is None or is_transient_status(status)
        return ModelUnavailableError(message) if is_transient else ModelError(message)


def _get_content_id(file: RepoFile) -> str:
    return f"sha256:{file.lfs.sha256}" if file.lfs else f"git-sha1:{file.blob_id}"
