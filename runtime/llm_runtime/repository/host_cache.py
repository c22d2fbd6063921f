"""The LRU policy for the models' weights and tokenizers in host memory, under one limit for all."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from llm_runtime.engines.ipc import DropTokenizerRequest, DropWeightsRequest
from llm_runtime.repository.engine_slot import EngineSlot


class _Weights(NamedTuple):
    slot: EngineSlot
    key: str


@dataclass
class _Tokenizers:
    """One version's tokenizers: the server's, and one in each engine that has run the version."""

    server_bytes: int
    release: Callable[[], bool]
    engine_bytes: dict[EngineSlot, int] = field(default_factory=dict)


class HostCache:
    """Every size is for one tensor-parallel rank. What is in use counts, and is never evicted."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        # Least recently used first. A string is the version key of an item in `_tokenizers`.
        self._sizes: OrderedDict[_Weights | str, int] = OrderedDict()
        self._tokenizers: dict[str, _Tokenizers] = {}

    @property
    def used_bytes(self) -> int:
        return sum(self._sizes.values())

    def contains(self, slot: EngineSlot, weights_key: str) -> bool:
        return _Weights(slot, weights_key) in self._sizes

    def can_hold(self, slot: EngineSlot, size: int) -> bool:
        """Return whether `size` fits beside the weights that other slots are running."""
        active_bytes = sum(
            other_size
            for item, other_size in self._sizes.items()
            if isinstance(item, _Weights)
            and item.slot is not slot
            and item.key == item.slot.weights_key
        )
        return active_bytes + size <= self._capacity_bytes

    def reserve_swap(self, slot: EngineSlot, weights_key: str, size: int) -> bool:
        """Make room for `slot`'s next weights, and return whether its current ones stay cached."""
        previous_key, slot.weights_key = slot.weights_key, weights_key
        if previous_key:
            self._touch_weights(_Weights(slot, previous_key), size)
        self.touch_tokenizers(slot.version_key)  # so that they outlast the weights
        self._touch_weights(_Weights(slot, weights_key), size)
        self.record_size(slot, size)
        return previous_key is None or self.contains(slot, previous_key)

    def record_size(self, slot: EngineSlot, size: int) -> None:
        """Count each of `slot`'s models as at least `size`, and evict what no longer fits.

        The models of one engine have equal sizes. Packed layouts can exceed the estimate.
        """
        items = self._list_weights(slot)
        self._sizes.update(
            dict.fromkeys(items, max([size, *(self._sizes[item] for item in items)]))
        )
        self.evict_excess()

    def add_tokenizers(self, version_key: str, size: int, release: Callable[[], bool]) -> None:
        """Count the server's tokenizer. `release` frees it, or returns False if it is in use."""
        self.remove_tokenizers(version_key)
        self._tokenizers[version_key] = _Tokenizers(size, release)
        self._sizes[version_key] = size
        self.evict_excess()

    def record_engine_tokenizer(self, slot: EngineSlot, version_key: str, size: int) -> None:
        if (tokenizers := self._tokenizers.get(version_key)) is not None:
            tokenizers.engine_bytes[slot] = max(size, tokenizers.engine_bytes.get(slot, 0))
            self._update_tokenizer_size(version_key)

    def touch_tokenizers(self, version_key: str | None) -> None:
        if version_key in self._tokenizers:
            self._sizes.move_to_end(version_key)

    def remove_tokenizers(self, version_key: str) -> None:
        if tokenizers := self._tokenizers.pop(version_key, None):
            del self._sizes[version_key]
            for slot in tokenizers.engine_bytes:
                slot.worker.send(DropTokenizerRequest(version_key))

    def evict_excess(self) -> None:
        excess_bytes = self.used_bytes - self._capacity_bytes
        for item, size in list(self._sizes.items()):
            if excess_bytes <= 0:
                break
            if isinstance(item, _Weights):
                self.evict(*item)
            elif self._tokenizers[item].release():
                self.remove_tokenizers(item)
            if item not in self._sizes:
                excess_bytes -= size

    def evict(self, slot: EngineSlot, weights_key: str) -> None:
        """Free the weights, unless the slot is running them."""
        if weights_key != slot.weights_key and self.contains(slot, weights_key):
            del self._sizes[_Weights(slot, weights_key)]
            slot.worker.send(DropWeightsRequest(weights_key))

    def remove_slot(self, slot: EngineSlot) -> None:
        for item in self._list_weights(slot):
            del self._sizes[item]
        for version_key, tokenizers in self._tokenizers.items():
            tokenizers.engine_bytes.pop(slot, None)
            self._update_tokenizer_size(version_key)

    def _list_weights(self, slot: EngineSlot) -> list[_Weights]:
        return [item for item in self._sizes if isinstance(item, _Weights) and item.slot is slot]

    def _touch_weights(self, item: _Weights, size: int) -> None:
        self._sizes.setdefault(item, size)
        self._sizes.move_to_end(item)

    def _update_tokenizer_size(self, version_key: str) -> None:
        tokenizers = self._tokenizers[version_key]
        self._sizes[version_key] = tokenizers.server_bytes + sum(tokenizers.engine_bytes.values())
