"""A saved probe's scores on stored rows, and how its flags do there: by row, by chain, and at every token."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from scipy.special import expit

from analyses.data.examples import Examples
from analyses.data.features import HiddenStates, TokenStates
from analyses.data.sequences import Runs
from analyses.evaluation.bootstrap import mean
from analyses.evaluation.metrics import AUC, Metric, Sample, estimate
from analyses.probes.probe import Probe, score
from analyses.results import Estimate
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.errors import Caution, WarningCode
from featurestore.probes.scorer import RunningScore, Scorer

_MOST_BANDS, _LEAST_IN_BAND = 4, 20


@dataclass(frozen=True, eq=False)
class Scored:
    """Rows, or chains. Each array has a value for each."""

    rows: Array  # their numbers among the examples
    chains: Array
    groups: Array
    labels: Array  # -1 where there is none
    lengths: Array  # the stored rows that were read
    scores: Array  # once it is finished
    peaks: Array  # the highest score of any of its prefixes

    @classmethod
    def of(cls, examples: Examples, rows: Array, scorer: Scorer, layer: int, execution: Execution) -> Self:
        """For a scorer of whole chains, the examples are sequences."""
        arguments = examples, examples.layers([layer]), rows, "none", execution
        if examples.sequences:
            so_far = (RunningScore(scorer).push(states) for states in TokenStates(*arguments).chains(rows))
            lengths, scores, peaks = map(
                np.array, zip(*((len(s), s[-1], s.max()) for s in so_far), strict=True)
            )
        else:
            scores = score(HiddenStates(*arguments), rows, [Probe.of(scorer)], execution.tuning)[:, 0]
            lengths, peaks = np.ones(len(rows), dtype=np.int64), scores
        labels = examples.target.values[rows]
        return cls(rows, examples.chains[rows], examples.groups[rows], labels, lengths, scores, peaks)

    @classmethod
    def none(cls) -> Self:
        return cls(*(np.empty(0, dtype=np.int64) for _ in fields(cls)))

    def only(self, kept: Array | slice) -> "Scored":
        return Scored(*(values[kept] for values in vars(self).values()))

    def by_chain(self) -> "Scored":
        """A chain has the label and the score of its highest row."""
        rows = self.only(np.argsort(self.chains, kind="stable"))
        runs = Runs(np.unique(self.chains, return_counts=True)[1])
        highest = {name: runs.max(values) for name, values in vars(rows).items()}
        return Scored(**highest | {"lengths": runs.sum(rows.lengths)})

    def negatives(self, partial_chains: Array, with_unlabelled: bool) -> tuple["Scored", "Scored"]:
        """The rows, and the whole chains, that count as label 0.

        A chain's labels may stop at its first error, so no unlabelled row of a chain with label 1 does.
        """
        if not len(self.rows):
            return self, self
        is_assumed = (self.labels < 0) & ~np.isin(self.chains, self.chains[self.labels == 1])
        rows = replace(self, labels=np.where(is_assumed & with_unlabelled, 0, self.labels))
        chains = rows.by_chain()
        is_clean = (chains.labels == 0) & ~np.isin(chains.chains, partial_chains)
        return rows.only(rows.labels == 0), chains.only(is_clean)

    def rate(self, name: str, is_flagged: Array, label: int) -> Metric:
        """The share of those with this label that are flagged."""
        return Metric(name, lambda sample: mean(is_flagged, sample.units, self.labels == label))

    def estimates(
        self, metrics: list[Metric], bootstrap: int, seed: int, resample: str
    ) -> dict[str, Estimate]:
        units = self.groups if resample == "groups" else np.arange(len(self.groups))
        return estimate(metrics, Sample(self.scores, self.labels, units), bootstrap, seed)

    def by_length(self, threshold: float, live: float | None) -> list[dict[str, Any]]:
        """Bands of about equal size, but that chains of one length share a band."""
        count = int(np.clip(len(self.lengths) // _LEAST_IN_BAND, 1, _MOST_BANDS))
        edges = np.quantile(self.lengths, np.arange(1, count) / count, method="lower")
        bands = np.searchsorted(np.minimum(edges, self.lengths.max() - 1), self.lengths)
        return [self.only(bands == band).band(threshold, live) for band in np.unique(bands)]

    def band(self, threshold: float, live: float | None) -> dict[str, Any]:
        def share(scores: Array, above: float | None, label: int) -> float | None:
            scores = scores[self.labels == label]
            return float((scores > above).mean()) if len(scores) and above is not None else None

        return {
            "shortest": int(self.lengths.min()),
            "longest": int(self.lengths.max()),
            "n_positive": int(self.labels.sum()),
            "n_negative": int((self.labels == 0).sum()),
            "auc": AUC.of(self.scores, self.labels) if np.ptp(self.labels) else None,
            "tpr": share(self.scores, threshold, 1),
            "fpr": share(self.scores, threshold, 0),
            "live_fpr": share(self.peaks, live, 0),
        }

    def length_cautions(self, threshold: float) -> list[Caution]:
        from scipy.stats import mannwhitneyu

        clean = self.only(self.labels == 0)
        flagged, passed = clean.lengths[clean.scores > threshold], clean.lengths[clean.scores <= threshold]
        if (
            not (len(flagged) and len(passed) and np.ptp(clean.lengths))
            or mannwhitneyu(flagged, passed).pvalue > 0.01
        ):
            return []
        message = (
            f"The false-positive rate depends on length: the clean chains that are flagged have a median of "
            f"{np.median(flagged):g} rows, and the others of {np.median(passed):g}. Set the threshold on chains "
            "as long as those that it will judge."
        )
        return [Caution(WarningCode.FPR_VARIES_WITH_LENGTH, message)]


def flag_metrics(
    scored: Scored,
    per: str,
    threshold: float,
    live: float | None,
    calibration: tuple[float, float],
    bootstrap: int,
    seed: int = 0,
    resample: str = "groups",
) -> dict[str, Estimate]:
    """The rates at a probe's thresholds and its Brier score, on what it scored. Some of that has a label."""
    rows, chains = (part.only(part.labels >= 0) for part in (scored, scored.by_chain()))
    errors = (expit(calibration[0] * rows.scores + calibration[1]) - rows.labels) ** 2
    metrics = {rows: [Metric("brier_calibrated", lambda sample: mean(errors, sample.units))], chains: []}
    flagged, prefix = (chains, "chain_") if per == "chain" else (rows, "")
    for name, label in (("tpr", 1), ("fpr", 0)):
        metrics[flagged].append(
            flagged.rate(f"{prefix}{name}_at_threshold", flagged.scores > threshold, label)
        )
    if live is not None:
        metrics[chains] += [
            chains.rate("live_tpr_at_live_threshold", chains.peaks > live, 1),
            chains.rate("live_fpr_at_live_threshold", chains.peaks > live, 0),
            chains.rate("live_fpr_at_threshold", chains.peaks > threshold, 0),
        ]
    parts = (part.estimates(wanted, bootstrap, seed, resample) for part, wanted in metrics.items() if wanted)
    return {name: value for part in parts for name, value in part.items()}
