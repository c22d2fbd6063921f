"""Pins a store that has no immutable revisions, by a fingerprint of its listing.

A pod that finds another fingerprint exits with the same error as on a changed volume, so the
operator checks the new files and rolls them out.
"""

import hashlib
from collections.abc import Iterable, Sequence

from llm_core.model_files.download import select_model_paths
from llm_core.model_files.fingerprint import validate_fingerprint
from llm_core.model_files.stores.interface import Listing, RemoteFile


def pin_listing(
    files: Iterable[RemoteFile], directories: Sequence[str], expected_revision: str | None
) -> Listing:
    """Return a listing whose revision is the fingerprint of the model files in `directories`."""
    files_by_path = {file.path: file for file in files}
    model_files = {
        files_by_path[path]
        for directory in set(directories)
        for path in select_model_paths(files_by_path, directory, include_code=True)
    }
    hash_input = sorted((file.path, file.size, file.content_id) for file in model_files)
    fingerprint = hashlib.sha256(ascii(hash_input).encode()).hexdigest()[:16]
    validate_fingerprint(fingerprint, expected_revision or fingerprint)
    return Listing(fingerprint, list(files_by_path.values()))
