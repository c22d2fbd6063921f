"""An artifact in an OCI registry: files that ORAS pushed, or a CNCF ModelPack."""

import hashlib
import re
import tarfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice

from pydantic import BaseModel, Field, ValidationError

from llm_core.errors import ModelError
from llm_core.model_files.stores.http_ranges import build_range_headers, read_response_range
from llm_core.model_files.stores.interface import MAX_CONNECTIONS, MAX_FILES, Listing, RemoteFile
from llm_core.model_files.stores.oci_client import RegistryClient
from llm_core.model_files.stores.range_reader import open_headers
from llm_core.model_files.stores.urls import OCI_REFERENCE_PATTERN

_MAX_MANIFEST_BYTES = 4 * 2**20  # the distribution specification's limit
_MANIFEST_TYPES = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_TITLE_ANNOTATION = "org.opencontainers.image.title"
_PATH_ANNOTATIONS = ("org.cncf.model.filepath", "org.cnai.model.filepath", _TITLE_ANNOTATION)
_ORAS_DIRECTORY_ANNOTATION = "io.deis.oras.content.unpack"
# "cnai" is the name in ModelPack's early releases.
_MODELPACK_TYPE = re.compile(r"application/vnd\.(cncf|cnai)\.model\.(?P<kind>[a-z]+)\..*")
_UNUSED_LAYER_KINDS = ("doc", "dataset")


class _Layer(BaseModel):
    media_type: str = Field(alias="mediaType")
    digest: str = Field(pattern="^(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})$")
    size: int
    annotations: dict[str, str] = {}

    @property
    def path(self) -> str | None:
        return next(filter(None, map(self.annotations.get, _PATH_ANNOTATIONS)), None)

    @property
    def is_single_file(self) -> bool:
        if _MODELPACK_TYPE.fullmatch(self.media_type):
            return self.media_type.endswith(".raw")
        # ORAS gives a plain file the media type of a tar archive.
        is_directory = self.annotations.get(_ORAS_DIRECTORY_ANNOTATION) == "true"
        return _TITLE_ANNOTATION in self.annotations and not is_directory

    @property
    def is_unused(self) -> bool:
        """Whether serving never needs it. A tokenizer's merges.txt may be typed as a document."""
        match = _MODELPACK_TYPE.fullmatch(self.media_type)
        is_readable = self.media_type.endswith((".raw", ".tar"))
        return bool(match and match["kind"] in _UNUSED_LAYER_KINDS) and not (
            is_readable and (self.path or "").endswith((".txt", ".json"))
        )


class _Manifest(BaseModel):
    layers: list[_Layer] = Field(max_length=MAX_FILES)


class OciStore:
    _SCHEME = "https"

    def __init__(self, reference: str) -> None:
        if not re.fullmatch(OCI_REFERENCE_PATTERN, reference):
            raise ModelError("an OCI reference has the form HOST/REPOSITORY[:TAG][@sha256:HEX]")
        name, _, self._digest = reference.partition("@")
        host, _, tagged_repository = name.partition("/")
        repository, _, tag = tagged_repository.partition(":")
        self._reference, self._tag = reference, tag or "latest"
        self.origin = f"{self._SCHEME}://{host}/{repository}"
        self._client = RegistryClient(self._SCHEME, host, repository)
        self._list_archive = cache(self._read_archive_members)

    def list_files(self, directories: Sequence[str], revision: str | None = None) -> Listing:
        digest, manifest = self._fetch_manifest(revision or self._digest or None)
        layers = [layer for layer in manifest.layers if not layer.is_unused]
        files_by_path: dict[str, RemoteFile] = {}  # a later layer replaces an earlier file
        with ThreadPoolExecutor(MAX_CONNECTIONS) as pool:
            for files in pool.map(self._list_layer, layers):
                files_by_path |= {file.path: file for file in files}
        return Listing(digest, list(files_by_path.values()))

    def read_range(self, file: RemoteFile, start: int, stop: int) -> Iterator[bytes]:
        offset, layer_size, digest = file.locator.split()
        start, stop = start + int(offset), stop + int(offset)
        blob = RemoteFile(file.path, int(layer_size), digest)
        headers = build_range_headers(start, stop)
        with self._client.open_response(f"blobs/{digest}", headers) as response:
            yield from read_response_range(response, blob, start, stop)

    def _fetch_manifest(self, expected_digest: str | None) -> tuple[str, _Manifest]:
        path, content = f"manifests/{expected_digest or self._tag}", b""
        with self._client.open_response(path, {"Accept": ", ".join(_MANIFEST_TYPES)}) as response:
            for chunk in response.iter_content(_MAX_MANIFEST_BYTES // 4):
                if len(content := content + chunk) > _MAX_MANIFEST_BYTES:
                    raise ModelError(f"the manifest of {self._reference} is over the 4 MiB limit")
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        if expected_digest not in (None, digest):
            raise ModelError(f"the registry returned the manifest {digest}, not {expected_digest}")
        try:
            return digest, _Manifest.model_validate_json(content)
        except ValidationError:
            raise ModelError(
                f"{self._reference} has no valid list of layers; if it is an index, give the "
                "digest of one of its manifests"
            ) from None

    def _list_layer(self, layer: _Layer) -> list[RemoteFile]:
        if layer.is_single_file and layer.path:
            locator = _format_locator(layer.digest, layer.size)
            return [RemoteFile(layer.path.removeprefix("./"), layer.size, layer.digest, locator)]
        if not layer.media_type.endswith(".tar"):
            raise ModelError(
                f"the layer {layer.path or layer.digest!a} of {self._reference} is "
                f"{layer.media_type!a}, which cannot be read in ranges; push uncompressed "
                "layers, such as each file with `oras push REFERENCE *`"
            )
        return self._list_archive(layer.digest, layer.size)

    def _read_archive_members(self, digest: str, size: int) -> list[RemoteFile]:
        blob = RemoteFile(digest, size, digest, _format_locator(digest, size))
        try:
            with tarfile.open(fileobj=open_headers(self.read_range, blob), mode="r:") as archive:
                members = list(islice(archive, MAX_FILES + 1))
        except tarfile.TarError:
            raise ModelError(f"the layer {digest} is not a valid tar archive") from None
        if len(members) > MAX_FILES:
            raise ModelError(f"the layer {digest} has over {MAX_FILES:,} entries")
        return [
            RemoteFile(
                member.name.removeprefix("./"),
                member.size,
                f"tar:{digest}+{member.offset_data}",
                _format_locator(digest, size, member.offset_data),
            )
            for member in members
            if member.isreg() and not member.issparse()  # a link could point anywhere
        ]


class PlainHttpOciStore(OciStore):
    _SCHEME = "http"


def _format_locator(digest: str, layer_size: int, offset: int = 0) -> str:
    return f"{offset} {layer_size} {digest}"
