"""Chooses where a model is loaded: in a running engine, or in a new one."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from llm_runtime.repository.device_memory import DeviceMemory
from llm_runtime.repository.engine_slot import EngineSlot
from llm_runtime.repository.host_cache import HostCache
from llm_runtime.repository.preparation import ModelVersion


class Placement(NamedTuple):
    slots: Sequence[EngineSlot]  # each must finish its requests first
    # The memory of a new engine, which replaces `slots`. None swaps the weights of the only slot.
    memory_bytes: int | None = None


def plan_placement(
    version: ModelVersion,
    slots: Sequence[EngineSlot],
    claimed_slots: Collection[EngineSlot],
    memory: DeviceMemory,
    cache: HostCache,
) -> Placement | None:
    """Return None if the model needs one of `claimed_slots`, which earlier models wait for."""
    demand = version.demand
    free_bytes = memory.usable_bytes - sum(slot.memory_bytes for slot in slots)
    free_count = (memory.max_engine_count or math.inf) - len(slots)

    def is_cached(slot: EngineSlot) -> bool:
        return slot.weights_key == version.weights_key or cache.contains(slot, version.weights_key)

    def get_eviction_cost(slot: EngineSlot) -> tuple[bool, bool, bool, bool, float]:
        last_used_time = slot.model.released_at if slot.model else 0
        return (
            slot.is_busy,
            not slot.is_draining,
            not is_cached(slot),
            not slot.is_vacant,
            last_used_time,
        )

    candidates = sorted(
        (slot for slot in slots if slot not in claimed_slots), key=get_eviction_cost
    )
    compatible_slots = {
        slot
        for slot in slots
        if slot.can_swap_to(version) and cache.can_hold(slot, demand.weight_bytes)
    }
    if compatible_slots:
        target = next((slot for slot in candidates if slot in compatible_slots), None)
        has_room = free_count > 0 and free_bytes >= demand.desired_bytes
        if has_room and not (target and target.is_vacant):
            return Placement([], demand.desired_bytes)
        return Placement([target]) if target else None

    evicted_slots: list[EngineSlot] = []
    while free_count + len(evicted_slots) <= 0 or free_bytes < demand.min_bytes:
        if not candidates:
            return None
        evicted_slots.append(candidates.pop(0))
        free_bytes += evicted_slots[-1].memory_bytes
    return Placement(evicted_slots, min(free_bytes, demand.desired_bytes))
