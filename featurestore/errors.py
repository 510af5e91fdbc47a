"""Every error that a user can cause or meet. A message gives the cause, then the remedy."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class FeatureStoreError(Exception):
    """Base of the errors that are shown without a traceback."""


class InputError(FeatureStoreError, ValueError):
    """An option, a file or a question that cannot be used as given."""


class NotFiniteError(InputError):
    """States that are NaN or infinite."""


class NotFoundError(FeatureStoreError, LookupError):
    """A store, dataset, slice, layer, model or probe that does not exist."""


class ConflictError(FeatureStoreError, ValueError):
    """The name is taken by something else."""


class DamageError(FeatureStoreError, OSError):
    """A file of the store is missing or does not match its checksum."""


class LimitError(FeatureStoreError, ValueError):
    """A request that goes past a stated limit."""


class FeatureStoreWarning(UserWarning):
    """Something that may make a number mean less than it seems to."""


def listing(names: Iterable[object], most: int = 20) -> str:
    """Names for a message, cut off after `most`."""
    words = [str(name) for name in names]
    more = f" and {len(words) - most} more" if len(words) > most else ""
    return (", ".join(words[:most]) or "none") + more


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}, which is part of the {extra!r} extra. "
            f"In a checkout of the project, run: pip install '.[{extra}]'"
        ) from error
