"""The results of fitting a probe to save, of applying it, and of steering along it."""

from typing import Any, Literal, Self

from pydantic import Field

from analyses import charts
from analyses.results.base import Estimate, Record, Result, Table, interval, metric_columns
from analyses.results.targets import AucResult, EvaluateResult, Predictions
from featurestore.errors import InputError
from featurestore.probes import SavedProbe

_NO_RATE = {
    "outside": "They lie outside what its threshold was set on",
    "higher_scores": "They score higher than the rows that set its threshold, through more positives or a shift",
    "untested": "These rows, or those that the probe kept, have too few negatives to test for a shift",
}


class FitResult(EvaluateResult):
    """What the history keeps of a `fit_probe` that chose its layer or kind, or had a control."""

    saved: dict[str, Any] = Field(description="The probe's layer, kind, C, thresholds and calibration.")

    @classmethod
    def of(cls, cross_fitted: AucResult, query: dict[str, Any], probe: SavedProbe) -> Self:
        training, names = probe.training, {"threshold", "live_threshold", "fpr_bound", "calibration"}
        saved = {name: dict(training["query"])[name] for name in ("layer", "probe", "C")}
        control = training["control"]["datasets"] if "control" in training else []
        fields = {
            "query": query,
            "datasets": cross_fitted.datasets
            + [item for item in control if item not in cross_fitted.datasets],
            "saved": saved | probe.model_dump(mode="json", include=names),
            **probe.model_dump(include={"warnings", "warning_codes"}),
        }
        return cls(**dict(cross_fitted) | fields)


class Shift(Record):
    """Whether the unseen rows without label 1 differ from those that set a probe's threshold."""

    status: Literal["none_found", "higher_scores", "outside", "untested"] = Field(
        description="higher_scores: unlabelled rows score higher, through more positives or more false alarms."
    )
    p_value: float | None = None
    n_groups: int = Field(description="Those that were compared.")


class ApplyResult(Predictions, Result):
    """The result of `apply_probe`."""

    probe: str
    test: str
    n_scored: int
    n_flagged: int
    n_seen: int = Field(
        description="Rows that share a group, text, states or question with its training slice. Metrics leave them out."
    )
    metrics: dict[str, Estimate]
    shift: Shift | None = Field(
        None, description="For a binary probe, the test against its threshold's rows."
    )
    fpr: float | None = Field(
        None, description="The threshold's own rate. Null unless that test found no shift."
    )
    fpr_bound: float | None = Field(None, description="Its 95% bound, likewise.")
    scored: Literal["row", "chain"] = Field("row", description="What gets a score, and is counted.")
    level: Literal["row", "chain"] = Field("row", description="What the AUC and the rates are of.")
    by_length: list[dict[str, Any]] = Field([], description="Metrics of chains of each range of lengths.")
    scores: Table | None = Field(None, description="Each row's score, probability, flagged and seen.")

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {
                "probe": self.probe,
                "test": self.test,
                "n_scored": self.n_scored,
                **metric_columns(self.metrics),
            }
        ]

    def _brief(self) -> list[dict[str, Any]]:
        chances = {name: {"chance": chance} for name, chance in self.chance_levels.items()}
        return [
            {"metric": name, **metric.model_dump(), **chances.get(name, {})}
            for name, metric in self.metrics.items()
        ]

    def _remarks(self) -> list[str]:
        verb = "predicts" if self.names else f"flags {self.n_flagged} of"
        lines = [f"Probe {self.probe} {verb} the {self.n_scored} {self.scored}s of {self.test}."]
        if self.fpr is not None and self.fpr_bound is not None and self.shift:
            lines.append(
                f"No shift was found from the rows that set its threshold, in {self.shift.n_groups} groups. On such "
                f"rows its false-positive rate is {100 * self.fpr:g}%, and at most {self.fpr_bound:.1%}."
            )
        elif self.shift:
            lines.append(
                f"{_NO_RATE[self.shift.status]}, so the threshold's own false-positive rate is not given."
            )
        if self.level == "chain":
            lines.append("The AUC and the rates are of whole chains.")
        for band in self.by_length:
            rates = (
                f"{key} {band[key]:.3f}" for key in ("auc", "tpr", "fpr", "live_fpr") if band[key] is not None
            )
            counts = "Chains of {shortest} to {longest} rows, {n_positive} positive and {n_negative} negative"
            lines.append(f"{counts.format(**band)}: {', '.join(rates)}.")
        return lines

    def _interval_note(self) -> list[str]:
        is_shown = any(metric.ci_low is not None for metric in self.metrics.values())
        return ["95% intervals resample the test rows under this one probe."] if is_shown else []

    def _chart(self) -> Any:
        if not self.names:
            return charts.histograms(self.scores)
        unseen = self.scores and self.scores.filter(~self.scores["seen"].to_numpy())
        if (chart := self._predictions_chart(unseen, self.metrics)) is None:
            raise InputError(f"{self.test} has no unseen rows with a target to draw the predictions against.")
        return chart


class Dose(Record):
    """The change in log-odds of "no" against "yes" from the untouched model, as a mean over rows."""

    strength: float | None = Field(description="In standard deviations; null for projecting out.")
    effect: float
    ci_low: float | None
    ci_high: float | None
    random_mean: float | None
    random_low: float | None = Field(description="The lowest of the random directions' effects.")
    random_high: float | None


class SteeringResult(Result):
    """The result of `steering`."""

    probe: str
    test: str
    n_rows: int
    log_odds: float = Field(description='Mean log-odds of "no" in the untouched model.')
    answer_share: float = Field(description='Its mean probability of answering "yes" or "no" at all.')
    answer_auc: float | None = Field(description="How well its own answer ranks the labels.")
    doses: list[Dose]

    def _rows(self) -> list[dict[str, Any]]:
        return [dose.model_dump() for dose in self.doses]

    def _brief(self) -> list[dict[str, Any]]:
        return [
            {
                "strength": "projected out" if dose.strength is None else f"{dose.strength:g}",
                "effect": dose.effect,
                "95% interval": interval(dose.ci_low, dose.ci_high),
                "random directions": interval(dose.random_low, dose.random_high),
            }
            for dose in self.doses
        ]

    def _remarks(self) -> list[str]:
        answer = "" if self.answer_auc is None else f", and its answer has AUC {self.answer_auc:.3f}"
        return [
            f"On {self.n_rows} rows of {self.test}, the model was asked {self.query['question']!r}",
            f'The effect is the change in log-odds of "no". Untouched, the model gives '
            f'{self.log_odds:+.2f}, puts {self.answer_share:.0%} on "yes" or "no"{answer}.',
        ]

    def _chart(self) -> Any:
        rows = [
            {"strength": dose.strength, "series": name, "effect": effect, "low": low, "high": high}
            for dose in self.doses
            for name, effect, low, high in (
                ("probe (95% interval)", dose.effect, dose.ci_low, dose.ci_high),
                ("random directions (range)", dose.random_mean, dose.random_low, dose.random_high),
            )
            if effect is not None
        ]
        return charts.dose_response(rows)
