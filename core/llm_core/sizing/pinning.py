"""Identifies the files that preflight inspects: a hub commit, a digest, or a fingerprint."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path, PurePosixPath

from llm_core.contracts.container import ADAPTERS_PATH
from llm_core.errors import LLMServiceError, ModelError, ModelUnavailableError, SettingError
from llm_core.model_files.download import select_model_paths
from llm_core.model_files.fingerprint import PinnedFiles
from llm_core.model_files.model_directory import (
    ADAPTER_CONFIG_FILE,
    detect_weight_format,
    is_hub_id,
    list_weight_files,
)
from llm_core.model_files.stores.content_pin import pin_listing
from llm_core.model_files.stores.interface import Listing
from llm_core.model_files.stores.urls import (
    StoreLocation,
    has_immutable_revisions,
    is_store_url,
    normalize_subpath,
    open_store,
    to_store_url,
)
from llm_core.settings import Settings, read_settings
from llm_core.sizing.inspection import InspectionRequest, build_error_report, inspect_model
from llm_core.sizing.model_source import HUB_SOURCE, read_model_info
from llm_core.sizing.quantization import may_load_smoothquant
from llm_core.sizing.report import InspectionReason, InspectionReport

SETTLE_SECONDS = 10.0
"""A copy counts as complete once no file has been written for this long."""


@dataclass(frozen=True)
class _FileStat:
    size: int
    mtime_ns: int
    # When it was written, since `cp -p` preserves mtime. A new hard link changes it too.
    ctime: float = field(compare=False)


def inspect_and_pin(
    request: InspectionRequest, previous_check: datetime | None = None
) -> InspectionReport:
    """Inspect the model, and add the commit or the fingerprint of `request.mounts`.

    `previous_check` is when the files that these replace were checked.
    """
    sources = list(request.mounts.values())
    try:
        if all(map(os.path.isabs, sources)):
            settings = read_settings(request.args, {} if request.files_only else request.environ)
            # Another server may load any file, unless the flags say otherwise.
            is_unknown = request.files_only and "quantization" not in settings.model_fields_set
            includes_smoothquant = is_unknown or may_load_smoothquant(settings.quantization)
            files = PinnedFiles(list(map(Path, sources)), includes_smoothquant=includes_smoothquant)
            return _inspect_directories(request, files, previous_check)
        if all(map(is_store_url, sources)):
            return _inspect_store(request, previous_check)
        return _inspect_commit(request)
    except ModelUnavailableError as error:
        return build_error_report(error, InspectionReason.CANNOT_CHECK)
    except (ModelError, SettingError) as error:
        return build_error_report(error, InspectionReason.BAD_FILES)


def resolve_pinned_files(settings: Settings) -> PinnedFiles:
    """Return the directories that `settings` select, and the revision of each remote one."""
    sources = read_model_info(settings, {}).sources
    commits = {}
    for repository in filter(is_hub_id, sources):
        from llm_core.sizing.hub import HubSource  # huggingface_hub is slow to import

        if commit := HubSource(repository, None, "").commit:
            commits[repository] = commit
    for url in filter(is_store_url, sources):
        location = StoreLocation.from_url(url)
        commits[url] = open_store(location.store_url).list_files([location.directory]).revision
    local_sources = (source for source in sources if not (is_hub_id(source) or source in commits))
    directories = [Path(source).absolute() for source in local_sources]
    return PinnedFiles(directories, commits, may_load_smoothquant(settings.quantization))


def _inspect_commit(request: InspectionRequest) -> InspectionReport:
    from llm_core.sizing.hub import HubSource  # huggingface_hub is slow to import

    # The mounts are subdirectories of one repository, at one revision.
    source = HUB_SOURCE.fullmatch(next(iter(request.mounts.values())))
    assert source
    name, revision = source["name"], source["revision"]
    commit = HubSource(name, revision, "").commit
    mounts = {
        path: location.replace(f"{name}@{revision}:", f"{name}@{commit or revision}:", 1)
        for path, location in request.mounts.items()
    }
    report = inspect_model(replace(request, mounts=mounts)).model_copy(update={"commit": commit})
    if commit and report.fits is not False and not request.files_only:
        with suppress(LLMServiceError):  # the pods' adapters are then fixed
            directories = [
                normalize_subpath(location.removeprefix(f"{name}@{revision}:"))
                for location in _list_base_sources(request)
            ]
            listing = open_store(to_store_url(name)).list_files(directories, commit)
            fingerprint = _fingerprint_without_adapters(listing, directories)
            return report.model_copy(update={"base_fingerprint": fingerprint})
    return report


def _list_base_sources(request: InspectionRequest) -> list[str]:
    return [source for path, source in request.mounts.items() if not path.startswith(ADAPTERS_PATH)]


def _fingerprint_without_adapters(listing: Listing, directories: Sequence[str]) -> str:
    """Return a value that is equal for commits that differ only in adapters under `directories`."""
    paths = (PurePosixPath(file.path) for file in listing.files)
    adapter_directories = {path.parent for path in paths if path.name == ADAPTER_CONFIG_FILE}
    adapter_directories -= {PurePosixPath(), *map(PurePosixPath, directories)}
    files = (
        file for file in listing.files if PurePosixPath(file.path).parent not in adapter_directories
    )
    return pin_listing(files, directories, None).revision


def _inspect_store(request: InspectionRequest, previous_check: datetime | None) -> InspectionReport:
    # The mounts are directories of one store.
    locations = list(map(StoreLocation.from_url, request.mounts.values()))
    store_url, directories = locations[0].store_url, [location.directory for location in locations]
    store = open_store(store_url)
    listing = store.list_files(directories)
    report = inspect_model(request)
    if report.reason in (InspectionReason.BAD_FILES, InspectionReason.CANNOT_CHECK):
        return report
    write_times: list[float] = []
    for location in locations:
        times_by_name = _get_write_times(listing, location.directory)
        write_times += times_by_name.values()
        if previous_check:
            _, shards = detect_weight_format([name for name in times_by_name if "/" not in name])
            shard_times = {name: times_by_name[name] for name in shards}
            _validate_shard_ages(location.url, shard_times, previous_check)
    if previous_check or report.fits is not False:
        _wait_until_settled(write_times)
    if store.list_files(directories).revision != listing.revision:
        raise ModelError(f"{store_url} is still being written; wait for the upload to finish")
    base_directories = [
        StoreLocation.from_url(url).directory for url in _list_base_sources(request)
    ]
    if has_immutable_revisions(store_url):
        fingerprint = _fingerprint_without_adapters(listing, base_directories)
        pins = {"commit": listing.revision, "base_fingerprint": fingerprint}
    else:
        pins = {"fingerprint": listing.revision}
        if base_directories != directories:
            pins["base_fingerprint"] = pin_listing(listing.files, base_directories, None).revision
    return report.model_copy(update=pins)


def _get_write_times(listing: Listing, directory: str) -> dict[str, float]:
    files = listing.filter_directory(directory)
    return {
        name: modified_at.timestamp()
        for name in select_model_paths(files, "", include_code=True)
        if (modified_at := files[name].modified_at)
    }


def _wait_until_settled(write_times: Iterable[float]) -> None:
    # Capped, since the file server's clock may be ahead of this node's.
    remaining_seconds = max(write_times, default=0) + SETTLE_SECONDS - time.time()
    time.sleep(min(max(remaining_seconds, 0), SETTLE_SECONDS))


def _inspect_directories(
    request: InspectionRequest, files: PinnedFiles, previous_check: datetime | None
) -> InspectionReport:
    stats = _stat_files(files)
    report = inspect_model(request)
    if report.reason is InspectionReason.BAD_FILES:
        return report
    if previous_check:
        for directory in files.directories:
            shards = (path for path in list_weight_files(directory) if path in stats)
            shard_times = {path.name: stats[path].ctime for path in shards}
            _validate_shard_ages(str(directory), shard_times, previous_check)
    if previous_check or report.fits is not False:  # a mistake in the spec is reported at once
        _wait_until_settled(stat.ctime for stat in stats.values())
    fingerprints = {"fingerprint": files.compute_fingerprint()}
    base_directories = list(map(Path, _list_base_sources(request)))
    if base_directories != files.directories:
        base_files = replace(files, directories=base_directories)
        fingerprints["base_fingerprint"] = base_files.compute_fingerprint()
    if changes := stats.items() ^ _stat_files(files).items():
        directory = min(path.parent for path, _ in changes)
        raise ModelError(f"{directory} is still being written; wait for the copy to finish")
    return report.model_copy(update=fingerprints)


def _stat_files(pinned_files: PinnedFiles) -> dict[Path, _FileStat]:
    stats = {}
    for directory in pinned_files.directories:
        files = pinned_files.list_files(directory)
        # rsync writes NAME as .NAME.XXXXXX, and then renames it.
        prefixes = tuple(f".{path.name}." for path in files)
        temporary_files = (path for path in directory.glob(".*") if path.name.startswith(prefixes))
        for path in (*files, *temporary_files):
            with suppress(OSError):
                stat = path.stat()
                stats[path] = _FileStat(stat.st_size, stat.st_mtime_ns, stat.st_ctime)
    return stats


def _validate_shard_ages(
    directory: str, write_times: Mapping[str, float], previous_check: datetime
) -> None:
    """Raise if only some shards were written after `previous_check`.

    An interrupted copy can leave complete shards of two checkpoints with identical headers.
    """
    shards = list(write_times)
    old_shards = [name for name in shards if write_times[name] < previous_check.timestamp()]
    if 0 < len(old_shards) < len(shards):
        raise ModelError(
            f"{directory} is partly overwritten: {len(old_shards)} of {len(shards)} shards, such "
            f"as {old_shards[0]}, are from the previous version; copy the rest, or run "
            "`llmservice restart` if they are meant to stay"
        )
