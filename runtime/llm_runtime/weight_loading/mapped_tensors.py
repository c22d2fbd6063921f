"""Copies tensors out of memory-mapped weight files.

A mapped tensor changes when its file is overwritten, and raises SIGBUS when it is truncated.
"""

import gc
from pathlib import Path

import torch

_MAPS_PATH = Path("/proc/self/maps")
_WEIGHT_SUFFIXES = (".safetensors", ".bin")


def copy_mapped_tensors() -> None:
    """Give each of this process's tensors that is mapped from a weight file its own memory."""
    if not (ranges := _get_mapped_ranges()):
        return
    copies: dict[object, torch.Tensor] = {}  # tied weights stay shared
    # Not by module: adapters and packed layers keep tensors outside of parameters and buffers.
    for tensor in gc.get_objects():
        if not (issubclass(type(tensor), torch.Tensor) and _is_mapped(tensor, ranges)):
            continue
        key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        with torch.inference_mode(tensor.is_inference()):
            if key not in copies:
                copies[key] = tensor.detach().clone()
            tensor.data = copies[key]


def _is_mapped(tensor: torch.Tensor, ranges: list[range]) -> bool:
    try:
        address = tensor.data_ptr() if tensor.is_cpu else 0
    except RuntimeError:  # a sparse or an opaque tensor has no storage
        return False
    return any(address in addresses for addresses in ranges)


def _get_mapped_ranges() -> list[range]:
    ranges = []
    for line in _MAPS_PATH.read_text(errors="replace").splitlines() if _MAPS_PATH.exists() else ():
        if line.removesuffix(" (deleted)").endswith(_WEIGHT_SUFFIXES):
            start, end = line.partition(" ")[0].split("-")
            ranges.append(range(int(start, 16), int(end, 16)))
    return ranges
