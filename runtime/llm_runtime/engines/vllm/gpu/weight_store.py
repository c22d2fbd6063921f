"""The `WeightStore` of a GPU rank.

CUDA graphs hold the addresses of the model's tensors, so a swap copies bytes into those tensors'
storages. Copying whole storages also covers tied weights, transposed views and packed layouts.
"""

import gc
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from llm_runtime.engines.vllm.gpu.pinned_memory import PinnedBuffer
from llm_runtime.engines.vllm.swapping.inventory import TensorInventory
from llm_runtime.engines.vllm.swapping.staging import (
    IncompatibleWeightsError,
    build_model,
    release_modules,
)

_ALIGNMENT_BYTES = 256


class _Snapshot(NamedTuple):
    buffer: PinnedBuffer
    storages: dict[str, torch.Tensor]  # slices of `buffer`


class _ModelMemory:
    """A model's storages as bytes, each under the path of the first tensor that uses it."""

    def __init__(self, inventory: TensorInventory) -> None:
        self.storages: dict[str, torch.Tensor] = {}
        self.layout: dict[str, object] = dict(inventory.scales)
        paths_by_address: dict[int, str] = {}
        for path, tensor in inventory.get_tensors().items():
            storage = tensor.untyped_storage()
            storage_path = paths_by_address.setdefault(storage.data_ptr(), path)
            if storage_path == path:
                data = torch.empty(0, dtype=torch.uint8, device=tensor.device)
                self.storages[path] = data.set_(storage)
            view = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
            self.layout[path] = storage_path, storage.nbytes(), *view


class GpuWeightStore:
    def __init__(self, worker: Any) -> None:
        self._inventory = TensorInventory.get_attached(worker.get_model())
        self._memory = _ModelMemory(self._inventory)
        self._snapshots: dict[str, _Snapshot] = {}

    def save_active(self, key: str) -> None:
        self._snapshots[key] = _take_snapshot(self._memory.storages)

    def load(self, key: str, config: Any) -> None:
        """Load on the device, where the quantization kernels run, and keep only a host copy."""
        if added_paths := self._inventory.find_added_tensors():
            raise IncompatibleWeightsError(f"the running model has created {added_paths[0]}")
        inventory = TensorInventory.get_attached(build_model(config))
        try:
            self._snapshots[key] = _take_snapshot(self._get_own_storages(inventory))
        finally:
            release_modules(set(inventory.modules.values()) - set(self._inventory.modules.values()))
            del inventory
            gc.collect()

    def activate(self, key: str) -> None:
        _copy_storages(self._snapshots[key].storages, self._memory.storages)

    def drop(self, key: str) -> None:
        if snapshot := self._snapshots.pop(key, None):
            snapshot.buffer.unpin()

    def _get_own_storages(self, inventory: TensorInventory) -> dict[str, torch.Tensor]:
        """Validate a second instance's layout, and omit the global buffers that both refer to."""
        memory, expected_layout = _ModelMemory(inventory), self._memory.layout
        for path in (*expected_layout, *memory.layout):
            if (actual := memory.layout.get(path)) != (expected := expected_layout.get(path)):
                raise IncompatibleWeightsError(
                    f"{path} is {actual}, and the running model's is {expected}"
                )
        return {
            path: data
            for path, data in memory.storages.items()
            if data.data_ptr() != self._memory.storages[path].data_ptr()
        }


def _take_snapshot(storages: Mapping[str, torch.Tensor]) -> _Snapshot:
    sizes = [len(data) + -len(data) % _ALIGNMENT_BYTES for data in storages.values()]
    buffer = PinnedBuffer(sum(sizes))
    host_storages = {
        path: region[: len(data)]
        for (path, data), region in zip(storages.items(), buffer.data.split(sizes), strict=True)
    }
    try:
        _copy_storages(storages, host_storages)
    except BaseException:
        buffer.unpin()
        raise
    return _Snapshot(buffer, host_storages)


def _copy_storages(
    sources: Mapping[str, torch.Tensor], destinations: Mapping[str, torch.Tensor]
) -> None:
    torch.cuda.synchronize()  # other streams may still use the tensors
    for path, source in sources.items():
        destinations[path].copy_(source, non_blocking=True)
    torch.cuda.synchronize()
