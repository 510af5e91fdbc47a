"""What a saved probe flags: rows, finished chains, or chains that are tested at every token."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import betaincinv

from analyses.data.examples import Examples
from analyses.data.features import TokenStates
from analyses.evaluation import metrics
from analyses.evaluation.bootstrap import Statistic, mean
from analyses.evaluation.metrics import AUC
from analyses.evaluation.pooling import ChainPooling
from analyses.utils.arrays import Array
from featurestore.errors import Caution, WarningCode
from featurestore.probes.aggregates import AGGREGATES
from featurestore.probes.scorer import RunningScore, Scorer

_MOST_BANDS, _LEAST_IN_BAND = 4, 20


@dataclass(frozen=True, eq=False)
class ScoredChains:
    """Each array has a value for each chain."""

    rows: Array  # the example that stands for it
    labels: Array
    lengths: Array  # the stored rows that were read
    scores: Array  # once it is finished
    peaks: Array  # the highest score of any of its prefixes

    @classmethod
    def of_rows(cls, examples: Examples, rows: Array, scores: Array, aggregate: str) -> ScoredChains:
        """From the scores of single rows. With no `aggregate`, a chain has that of its highest row."""
        how, chains = "max" if aggregate == "none" else aggregate, ChainPooling(examples, rows)
        (order, runs), finished = examples.in_order(rows), chains.pool(scores, how)
        peaks = [AGGREGATES[how]().push(own[:, None]).max() for own in runs.split(scores[order])]
        labels = chains.pool(examples.target.values[rows])
        return cls(rows[chains.last], labels, runs.sizes, finished, np.maximum(peaks, finished))

    @classmethod
    def of_sequences(
        cls, examples: Examples, states: TokenStates, rows: Array, scorers: Iterable[Scorer]
    ) -> ScoredChains:
        """With a scorer for each of the rows."""
        each = (RunningScore(own).push(x) for own, x in zip(scorers, states.chains(rows), strict=True))
        lengths, scores, peaks = map(np.array, zip(*((len(x), x[-1], x.max()) for x in each), strict=True))
        return cls(rows, examples.target.values[rows], lengths, scores, peaks)

    def only(self, is_kept: Array) -> ScoredChains:
        return ScoredChains(*(own[is_kept] for own in vars(self).values()))

    def live_rates(self, units: Array, live: float | None, finished: float) -> dict[str, Statistic]:
        """Of chains that are tested at every token, against the `live` threshold and that for `finished` chains."""
        if live is None:
            return {}
        return {
            "live_tpr_at_live_threshold": mean(self.peaks > live, units, self.labels == 1),
            "live_fpr_at_live_threshold": mean(self.peaks > live, units, self.labels == 0),
            "live_fpr_at_threshold": mean(self.peaks > finished, units, self.labels == 0),
        }

    def by_length(self, threshold: float, live: float | None) -> list[dict[str, Any]]:
        """Bands of about equal size, but that chains of one length share a band."""
        count = int(np.clip(len(self.lengths) // _LEAST_IN_BAND, 1, _MOST_BANDS))
        edges = np.quantile(self.lengths, np.arange(1, count) / count, method="lower")
        bands = np.searchsorted(np.minimum(edges, self.lengths.max() - 1), self.lengths)
        return [self.only(bands == band).figures(threshold, live) for band in np.unique(bands)]

    def figures(self, threshold: float, live: float | None) -> dict[str, Any]:
        def share(scores: Array, above: float | None, label: int) -> float | None:
            own = scores[self.labels == label]
            return float((own > above).mean()) if len(own) and above is not None else None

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
        if not (len(flagged) and len(passed) and np.ptp(clean.lengths)):
            return []
        message = (
            f"The false-positive rate depends on length: the clean chains that are flagged have a median of "
            f"{np.median(flagged):g} rows, and the others of {np.median(passed):g}. Set the threshold on chains "
            "as long as those that it will judge."
        )
        differs = mannwhitneyu(flagged, passed).pvalue < 0.01
        return [Caution(WarningCode.FPR_VARIES_WITH_LENGTH, message)] if differs else []


def fpr_bound(groups: Array, fpr: float) -> float:
    """The one-sided 95% bound on the true rate of a threshold set for `fpr` on negatives of these groups.

    For independent negatives it is exact: the share above their (k + 1)-th highest has a beta distribution. Those
    of one group may be copies of each other, so they count for no more than copies would.
    """
    sizes = np.unique(groups, return_counts=True)[1].astype(np.float64)
    count = len(groups) ** 2 / (sizes @ sizes)
    above = metrics.allowed_above(len(groups), fpr) * count / len(groups)
    return float(betaincinv(above + 1, count - above, 0.95))
