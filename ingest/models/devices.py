"""Where the model runs."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from featurestore.errors import InputError

SPREAD = "spread"  # over every visible GPU, by accelerate's device_map
WORKER_CARDS = "FEATURESTORE_WORKER_CARDS"  # in a local Dask worker's environment, such as 2,3


def is_left_open(device: str | None) -> bool:
    return device in (None, "auto")


def cards() -> list[int]:
    """The CUDA cards that this process is to use."""
    given = os.environ.get(WORKER_CARDS)
    return [int(card) for card in given.split(",")] if given else list(range(torch.cuda.device_count()))


def worker_environments(workers: int, device: str | None) -> list[dict[str, str]]:
    """Each local worker gets a card of its own, in turn; with `spread`, its share of the cards.

    CUDA_VISIBLE_DEVICES would not do, since a worker may have started CUDA before Dask sets its variables.
    """
    numbers = list(map(str, cards()))
    if not (numbers and (is_left_open(device) or device in ("cuda", SPREAD))):
        return [{} for _ in range(workers)]
    each = max(1, len(numbers) // max(workers, 1)) if device == SPREAD else 1
    firsts = (index * each % len(numbers) for index in range(workers))
    return [{WORKER_CARDS: ",".join(numbers[first : first + each])} for first in firsts]


def choose_device(device: str | None) -> str:
    if cards() and (is_left_open(device) or device == "cuda"):
        return f"cuda:{cards()[0]}"
    if is_left_open(device):
        return "mps" if torch.backends.mps.is_available() else "cpu"
    kind, _, index = ("cuda" if device == SPREAD else str(device)).partition(":")
    counts = {"cpu": 1, "mps": int(torch.backends.mps.is_available()), "cuda": torch.cuda.device_count()}
    if kind not in counts or not (index or "0").isdigit():
        raise InputError(f"{device!r} is not a device. Choose cpu, mps, cuda, cuda:N or {SPREAD}.")
    if int(index or 0) >= counts[kind]:
        raise InputError(
            f"Device {device} is not available to torch here. Leave --device out, or choose cpu."
        )
    return str(device)


def _cards_of(device: str | None) -> list[int]:
    kind, _, index = choose_device(device).partition(":")
    return cards() if kind == SPREAD else [int(index)] if kind == "cuda" else []


def placement(device: str) -> dict[str, Any]:
    """What makes `from_pretrained` put a model there. A worker's card also becomes its current one."""
    if WORKER_CARDS not in os.environ:
        return {"device_map": "auto" if device == SPREAD else device}
    torch.cuda.set_device(cards()[0])
    if device != SPREAD:
        return {"device_map": device}
    free = {card: torch.cuda.mem_get_info(card)[0] for card in cards()}
    return {"device_map": "auto", "max_memory": {**free, "cpu": psutil.virtual_memory().available}}


def gpu_gigabytes(device: str | None) -> float:
    """Total memory of the CUDA card that `device` means, or of all of them for `spread`."""
    return float(sum(torch.cuda.get_device_properties(card).total_memory for card in _cards_of(device)) / 1e9)


def default_dtype(device: str | None) -> str:
    """Cards before Ampere only emulate bfloat16, and float16 overflows in many models."""
    generations = [torch.cuda.get_device_properties(card).major for card in _cards_of(device)]
    return "bfloat16" if min(generations, default=0) >= 8 else "float32"


def cache_budget(model: Any) -> int:
    """Bytes for the keys and values of generation. The rest of what is free is left to the passes and other work."""
    used = {weight.device for weight in model.parameters() if weight.device.type == "cuda"}
    if not used:
        free = psutil.virtual_memory().available
        with suppress(OSError, ValueError):  # a container's limit, if there is one
            free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return int(free // 4)
    cuda = torch.cuda
    spare = (
        cuda.mem_get_info(card)[0] + cuda.memory_reserved(card) - cuda.memory_allocated(card) for card in used
    )
    return int(0.7 * min(spare) * len(used))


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
