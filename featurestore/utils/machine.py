"""What this machine offers: cores, and a folder for caches."""

import os
import sys
from pathlib import Path

from featurestore.errors import InputError


def cache_root() -> Path:
    """The folder outside any store for things that can be made again. It may not exist."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "featurestore"
    return Path(os.environ.get("FEATURESTORE_CACHE") or usual)


def cache_dir(purpose: str) -> Path:
    """A folder in the cache, which is made if need be."""
    folder = cache_root() / purpose
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"The cache folder cannot be made ({error.strerror}). Set FEATURESTORE_CACHE to a writable one."
        ) from error
    return folder


def cpu_count() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
