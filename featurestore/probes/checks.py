"""Whether a saved probe means anything on given states and tokens."""

from collections.abc import Sequence

from featurestore.errors import InputError
from featurestore.probes.aggregates import Doubles
from featurestore.probes.saved_probe import SavedProbe
from featurestore.storage.datasets import Dataset, StateSpace

_FAMILIAR = 0.02  # a share of the training rows


def space_of(probe: SavedProbe) -> StateSpace:
    return StateSpace(probe.weights_id, probe.site, probe.width)


def direction_of(probe: SavedProbe) -> Doubles:
    if probe.direction is None:
        what = f"has {len(probe.names)} outputs" if probe.names else "is a network"
        raise InputError(
            f"Probe {probe.name!r} {what}, so it has no one direction. Use a linear probe with one."
        )
    return probe.direction


def model_in(probe: SavedProbe, datasets: Sequence[Dataset]) -> str | None:
    """What a store calls this probe's model, if it has one such."""
    names = {item.model for item in datasets if item.states.weights_id == probe.weights_id}
    return probe.model if probe.model in names else names.pop() if len(names) == 1 else None


def check_space(probe: SavedProbe, model: str, space: StateSpace) -> None:
    """Refuse states of `model` that do not lie in the probe's own space."""
    expected = space_of(probe)
    if space._replace(width=expected.width) != expected:
        raise InputError(
            f"Probe {probe.name!r} was fitted on {probe.model} (weights {expected.weights_id}, {expected.site}), and "
            f"means nothing on {model} (weights {space.weights_id}, {space.site}). Fit a probe for that model."
        )
    if space != expected:
        raise InputError(f"The probe is {expected.width} wide and the states {space.width}. Use its model.")


def unfamiliar_tokens(probe: SavedProbe, tokens: Sequence[str]) -> list[str]:
    """A warning if some of these are of a kind that the probe hardly saw."""
    known = probe.training["token_kinds"]
    strange = [token for token in tokens if known and known.get(token_kind(token), 0) < _FAMILIAR]
    if not strange:
        return []
    return [
        f"{len(strange)} of the {len(tokens)} tokens read, such as {strange[0]!r}, are of a kind that the probe "
        f"was hardly trained on: it read mostly {max(known, key=known.__getitem__)}. Their scores may mean nothing."
    ]


def token_kind(token: str) -> str:
    """That by which two sets of read points are compared."""
    last = token.strip()[-1:]
    return (
        "digits"
        if last.isdigit()
        else "words"
        if last.isalpha()
        else "punctuation"
        if last
        else "white space"
    )
