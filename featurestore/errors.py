"""Every error and warning that a user can cause or meet. A message gives the cause, then the remedy."""

import difflib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum, auto
from typing import NamedTuple, TypedDict


class FeatureStoreError(Exception):
    """Base of the errors that are shown without a traceback."""


class InputError(FeatureStoreError, ValueError):
    """An option, a file or a query that cannot be used as given."""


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
    """A result that is right, but thin or surprising."""


class WarningCode(StrEnum):
    """What a warning is about. Results and saved probes keep these names in lower case, so never rename one."""

    OTHER = auto()  # in a probe that was saved without codes
    # What the datasets do not have in common
    DTYPE_DIFFERS = auto()
    TEMPLATE_DIFFERS = auto()
    READ_RULE_DIFFERS = auto()
    LABEL_MEANING_DIFFERS = auto()
    TOKEN_KIND_DIFFERS = auto()
    LAYERS_LEFT_OUT = auto()
    CONTROL_READ_DIFFERS = auto()
    CONTROL_OVERLAPS = auto()
    DATA_SHIFTED = auto()
    SCORES_HIGHER = auto()
    # Test rows that a fit has seen
    SPLIT_IGNORES_GROUPS = auto()
    GROUPS_LEAK = auto()
    PCA_SEES_TEST_ROWS = auto()
    CENTER_SEES_TEST_ROWS = auto()
    TRAINED_ROWS_LEFT_OUT = auto()
    # Too little data
    FEW_OF_A_CLASS = auto()
    FEW_GROUPS = auto()
    ONE_ROW_DOMINATES = auto()
    FEW_NEGATIVES = auto()
    SHUFFLES_LEFT_OUT = auto()
    TOO_FEW_TO_REFIT = auto()
    # Metrics that are right, but surprising
    REVERSED = auto()
    BASELINE_REVERSED = auto()
    FOLDS_DISAGREE = auto()
    NOT_ABOVE_CHANCE = auto()
    MODEL_HARDLY_ANSWERS = auto()
    NOT_CONVERGED = auto()
    LEVELS_DIFFER = auto()
    FPR_VARIES_WITH_LENGTH = auto()
    THRESHOLD_NOT_HELD_OUT = auto()
    TOKEN_CHOICE_LIMITED = auto()
    # How a target was read, or a concept erased
    TASK_ASSUMED = auto()
    NUMBER_FORMAT_ASSUMED = auto()
    VALUES_LEFT_OUT = auto()
    CLASS_NOT_TRAINED = auto()
    CONCEPT_FOLLOWS_TARGET = auto()
    ERASURE_INCOMPLETE = auto()
    # What a picture shows
    TRAINED_ROWS_DRAWN = auto()
    LAYER_DIFFERS = auto()
    # What was not done as asked
    ROWS_SAMPLED = auto()
    OPTION_HAS_NO_EFFECT = auto()
    METRIC_LEFT_OUT = auto()
    BASELINE_LEFT_OUT = auto()
    BASELINE_INCOMPLETE = auto()
    PROBE_COLUMN_MISSING = auto()
    LABELS_INVERTED = auto()


class Caution(NamedTuple):
    """One warning: a code for programs, and a message for people, which may be reworded at any time."""

    code: str
    message: str


class WarningFields(TypedDict):
    """Warnings as a result or a saved probe holds them: the messages, and their codes in the same order."""

    warnings: list[str]
    warning_codes: list[str]


def warning_fields(cautions: Iterable[Caution]) -> WarningFields:
    """Each distinct warning once."""
    distinct = dict.fromkeys(cautions)
    return {"warnings": [c.message for c in distinct], "warning_codes": [str(c.code) for c in distinct]}


def emit(messages: Iterable[str], stacklevel: int = 3) -> None:
    """Raise Python warnings, by default at the line that called the caller."""
    for message in messages:
        warnings.warn(message, FeatureStoreWarning, stacklevel=stacklevel)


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
