"""Why a model could not be fetched or loaded: the library's own words, and the remedy that fits them."""

from __future__ import annotations

from collections.abc import Iterator

from featurestore.errors import NotFoundError

# By the name of any class of the error or of its causes, since the hub's HTTP client differs by version.
_REMEDIES = (
    ({"GatedRepoError"}, "Accept its terms on the hub, and run `hf auth login`."),
    ({"RevisionNotFoundError"}, "Check the revision."),
    (
        {"RepositoryNotFoundError", "HFValidationError"},
        "Check the name, run `hf auth login` if it is private, or give a local folder.",
    ),
    ({"OfflineModeIsEnabled"}, "Unset HF_HUB_OFFLINE, or give a local folder."),
    ({"TransportError", "ConnectionError", "TimeoutError"}, "Check the connection, or give a local folder."),
    ({"ImportError"}, "Install what it names or, if that is for --attention, choose another kernel."),
    ({"SafetensorError"}, "A weights file is damaged: save or download it again."),
)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def unavailable(what: str, error: Exception) -> NotFoundError:
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    remedy = next((f"\n{words}" for names, words in _REMEDIES if names & kinds), "")
    cause = f"{type(error).__name__}: {str(error).strip()}"
    return NotFoundError(f"{what} cannot be downloaded or loaded. {cause}{remedy}")
