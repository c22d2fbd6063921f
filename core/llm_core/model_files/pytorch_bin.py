"""Reads the tensor sizes of a PyTorch `.bin` file, without torch or running pickled code."""

import pickle
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

from llm_core.errors import ModelError
from llm_core.model_files.file_io import open_model_file

# Each storage class, with its safetensors dtype and element size in bytes.
_STORAGE_DTYPES = {
    "DoubleStorage": ("F64", 8),
    "FloatStorage": ("F32", 4),
    "HalfStorage": ("F16", 2),
    "BFloat16Storage": ("BF16", 2),
    "LongStorage": ("I64", 8),
    "IntStorage": ("I32", 4),
    "ShortStorage": ("I16", 2),
}
_DEFAULT_STORAGE_DTYPE = ("U8", 1)
_MAX_PICKLE_BYTES = 64 * 2**20
# Before PyTorch 1.6 a file was five pickles, then each storage after eight bytes of length.
_LEGACY_PICKLE_COUNT = 5


type TensorSizes = list[tuple[str, int]]  # each tensor's dtype and size in bytes


class WeightFileSizes(NamedTuple):
    tensors: TensorSizes
    file_size: int  # the minimum for a complete file


class _PickleStub(dict[Any, Any]):
    """Replaces every class and function that a pickle names."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


class _StorageUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storages: dict[str, tuple[str, int]]) -> None:
        super().__init__(file)
        self._storages = storages

    def find_class(self, module: str, name: str) -> type:
        return type(name, (_PickleStub,), {})

    def persistent_load(self, reference: Any) -> None:
        _, storage_type, key, _, element_count, *_ = reference
        dtype, element_bytes = _STORAGE_DTYPES.get(storage_type.__name__, _DEFAULT_STORAGE_DTYPE)
        # Tied weights share a key, so they are counted once.
        self._storages[key] = (dtype, int(element_count) * element_bytes)


def read_storage_sizes(path: Path) -> WeightFileSizes:
    storages: dict[str, tuple[str, int]] = {}
    with open_model_file(path) as file:
        try:
            overhead_bytes = list_storages(file, storages)
        except OSError:
            raise
        except Exception:  # a broken pickle can raise anything
            raise ModelError(
                f"{path} is cut short or is not a PyTorch file; copy it again"
            ) from None
    sizes = list(storages.values())
    return WeightFileSizes(sizes, overhead_bytes + sum(size for _, size in sizes))


def list_storages(file: IO[bytes], storages: dict[str, tuple[str, int]]) -> int:
    """Fill in `storages`, and return a lower bound on the file's other bytes."""
    is_archive = file.read(2) == b"PK"
    file.seek(0)
    if not is_archive:
        for _ in range(_LEGACY_PICKLE_COUNT):
            _StorageUnpickler(file, storages).load()
        return file.tell() + 8 * len(storages)
    with zipfile.ZipFile(file) as archive:  # fails if truncated, since the directory is at the end
        (member,) = (entry for entry in archive.infolist() if entry.filename.endswith("/data.pkl"))
        if member.file_size > _MAX_PICKLE_BYTES:
            raise ValueError(f"data.pkl is larger than {_MAX_PICKLE_BYTES} bytes")
        with archive.open(member) as pickled:
            _StorageUnpickler(pickled, storages).load()
    return 0
