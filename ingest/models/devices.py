"""Where the model runs."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from featurestore.errors import InputError

SPREAD = "spread"  # over every visible GPU, by accelerate's device_map


def is_left_open(device: str | None) -> bool:
    return device in (None, "auto")


def choose_device(device: str | None) -> str:
    if is_left_open(device):
        return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    kind, _, index = ("cuda" if device == SPREAD else str(device)).partition(":")
    count = {"cpu": 1, "mps": int(torch.backends.mps.is_available()), "cuda": torch.cuda.device_count()}.get(
        kind
    )
    if count is None or not (index or "0").isdigit():
        raise InputError(f"{device!r} is not a device. Choose cpu, mps, cuda, cuda:N or {SPREAD}.")
    if int(index or 0) >= count:
        raise InputError(
            f"Device {device} is not available to torch here. Leave --device out, or choose cpu."
        )
    return str(device)


def gpu_gigabytes(device: str | None) -> float:
    """Total memory of the CUDA card that `device` means, or of all of them for `spread`."""
    device = choose_device(device)
    if device != SPREAD and not device.startswith("cuda"):
        return 0.0
    cards = range(torch.cuda.device_count()) if device == SPREAD else [int(device.partition(":")[2] or 0)]
    return sum(torch.cuda.get_device_properties(card).total_memory for card in cards) / 1e9


def default_dtype(device: str | None) -> str:
    return "bfloat16" if gpu_gigabytes(device) else "float32"


def cache_budget(model: Any) -> int:
    """Bytes for the keys and values of generation. The rest of what is free is left to the passes and other work."""
    cards = {weight.device for weight in model.parameters() if weight.device.type == "cuda"}
    if not cards:
        free = psutil.virtual_memory().available
        with suppress(OSError, ValueError):  # a container's limit, if there is one
            free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return int(free // 4)
    cuda = torch.cuda
    spare = (
        cuda.mem_get_info(card)[0] + cuda.memory_reserved(card) - cuda.memory_allocated(card)
        for card in cards
    )
    return int(0.7 * min(spare) * len(cards))


def is_out_of_memory(error: BaseException) -> bool:
    words = str(error).lower()
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and ("out of memory" in words or "can't allocate memory" in words)
    )


def device_of(module: Any) -> Any:
    """Where a module with a weight computes. If the weight is offloaded, accelerate's hook knows."""
    if not module.weight.is_meta:
        return module.weight.device
    hook = module._hf_hook  # noqa: SLF001
    return torch.device(getattr(hook, "hooks", [hook])[0].execution_device or 0)
