"""The result of an audit: a probe beside cheaper detectors, and a verdict."""

from typing import Any, Literal, Self

from pydantic import Field, computed_field

from analyses import charts
from analyses.results.base import Estimate, Record, Result, Row, interval
from analyses.results.cells import Control
from featurestore.errors import listing
from featurestore.utils.display import text_table, visible

Verdict = Literal["beyond_baselines", "explained_by_baselines", "no_signal", "reversed", "inconclusive"]

_SMALL_GAIN, _WEAK_AUC = 0.02, 0.6
COMBINED, WITH_PROBE = "baselines combined", "baselines with the probe"
NO_REASON = "unknown"
REASONS = {
    "cut_off": "cut off before a final answer",
    "empty": "empty",
    "undecided": "left undecided by the grader",
    "no_reference": "without a reference",
    "partly_right": "partly right",
    "error": "failed in the evaluation",
    "no_verdict": "without a verdict from the judge",
    NO_REASON: "for no recorded reason",
}
MANY_UNLABELLED = 0.2
_VERDICTS = {
    "beyond_baselines": "The probe knows something that the baselines do not.",
    "explained_by_baselines": f"The probe beats chance, but adds less than {_SMALL_GAIN} in AUC to the baselines.",
    "no_signal": f"The probe finds nothing: it does not beat chance, and its AUC is below {_WEAK_AUC}.",
    "reversed": (
        "The probe ranks unseen rows backwards. That happens when something, such as a city, recurs in another "
        "group with the opposite label; --group-by can keep it in one group."
    ),
    "inconclusive": "There is too little data to say whether the probe knows anything beyond the baselines.",
}


class Detector(Record):
    """An out-of-fold AUC with its 95% refit interval. All three are null for a detector that the data lacks."""

    auc: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None

    @classmethod
    def of(cls, estimate: Estimate) -> Self:
        return cls(auc=estimate.value, ci_low=estimate.ci_low, ci_high=estimate.ci_high)

    def __str__(self) -> str:
        return f"{self.auc:.3f} ({interval(self.ci_low, self.ci_high) or 'no interval'})"


def verdict_of(probe: Detector, gain: Estimate) -> Verdict:
    if probe.ci_low is None or probe.ci_high is None or gain.ci_low is None or gain.ci_high is None:
        return "inconclusive"
    if probe.ci_high < 0.5:
        return "reversed"
    if probe.ci_low <= 0.5:
        return "no_signal" if probe.ci_high < _WEAK_AUC else "inconclusive"
    if gain.ci_low > 0:
        return "beyond_baselines"
    return "explained_by_baselines" if gain.ci_high < _SMALL_GAIN else "inconclusive"


class Audited(Result):
    """What both kinds of audit say of their data."""

    label_means: str = Field(description="What label 1 means.")
    level: Literal["row", "chain"] = Field("row", description="What gets a score, and is counted.")
    layers: list[int] = Field(description="The candidate layers.")
    is_thinned: bool = Field(description="Whether the data's size left fewer candidates than usual.")
    model_labelled: list[str] = Field(
        [], description="For each dataset that a judge labelled, which and how much."
    )
    other_writers: list[str] = Field([], description="For each dataset from another model's log, which.")

    def _with_sources(self, sentences: list[str]) -> str:
        return " ".join(
            [*sentences, *(f"Dataset {phrase}." for phrase in self.model_labelled + self.other_writers)]
        )


class AuditResult(Audited):
    """The result of `audit`: the verdict, and the metrics behind it."""

    verdict: Verdict = Field(description="What the probe's and the gain's refit intervals allow one to say.")
    missing_baselines: list[str] = Field(
        description="Those of text, length and confidence that the data lacks."
    )
    not_run: list[str] = Field(
        [], description="The strong baselines that it could have, or has in part, and was not set against."
    )
    commands: list[str] = Field([], description="Those that add the ones that it can have.")
    detectors: dict[str, Detector] = Field(description="probe, text, and each further baseline but length.")
    others: dict[str, Detector] = Field(description="Length, each field of confidence, and combinations.")
    gain: Estimate = Field(
        description="The AUC of the baselines with the probe's score, less theirs without."
    )
    cost: dict[str, float | None] = Field(
        {}, description="Each detector's extra model tokens for one example."
    )
    leads: dict[str, Estimate] = Field({}, description="The probe's AUC less each baseline's.")
    unscored: dict[str, float] = Field(
        {},
        description="The share of rows that a baseline has no score for. The gain and its lead leave them out.",
    )
    cascade: list[Row] = Field(
        [],
        description="The AUC and cost for each share of rows that the probe hands on to the best costly baseline.",
    )
    shuffled: Control | None = Field(description="The same probe and choices on shuffled labels.")
    confidence_field: str | None = Field(
        description="The field that the most folds chose for the confidence."
    )
    n_rows: int = Field(description="Scored rows or chains.")
    n_positive: int = Field(description="Those with label 1.")
    n_groups: int = Field(description="Their groups.")
    n_unlabelled: int = Field(description="Rows, or responses, that were left out for want of a label.")
    unlabelled_share: float = Field(0, description="Their share of the labelled and unlabelled together.")
    unlabelled: dict[str, int] = Field(
        {},
        description="Their number by reason: a `grade_note`, no_verdict or unknown.",
    )
    Cs: list[float] = Field(description="The candidate inverse penalties, if the probe has one.")
    choices: list[Row] = Field(description="Each fold's layer and C.")
    learning_curve: list[Row] = Field(description="The mean AUC of fits on shares of the training groups.")
    calibration: list[Row] = Field(
        description="Predicted and observed rates of label 1, in bins of equal size."
    )
    brier: float = Field(description="Of the probe's probabilities, calibrated inside the folds.")
    worst: list[Row] = Field(description="Of each label, the rows that the probe gets most wrong.")
    kinds: list[Row] = Field([], description="With by: AUCs within each kind, and with that kind held out.")
    within_kinds: Detector | None = Field(
        None, description="With by: the AUC over pairs of rows of one kind."
    )
    kinds_held_out: Detector | None = Field(
        None,
        description="With by: the AUC of probes that never saw a row's kind. Its interval is of test rows alone.",
    )

    def _rows(self) -> list[Row]:
        both = {**self.detectors, **self.others}
        return [
            {"detector": name, **one.model_dump(), "cost": self.cost.get(name)}
            for name, one in both.items()
            if one.auc is not None
        ]

    def _opening(self, unlabelled: str) -> str:
        """The verdict, with all that limits it in the same sentence."""
        verdict, limits = f"Verdict: {self.verdict.replace('_', ' ')}", []
        if self.verdict.endswith("baselines"):
            verdict += f" ({listing(name for name in self.cost if name != 'probe')})"
        if self.not_run:
            commands = " and ".join(f"`{command}`" for command in self.commands)
            limits.append(
                f"it was not set against {listing(self.not_run)}{commands and f' (run {commands})'}"
            )
        if self.unlabelled_share > MANY_UNLABELLED:
            limits.insert(0, unlabelled)
        return f"{verdict}, but {', and '.join(limits)}." if limits else f"{verdict}."

    def _alone(self) -> list[str]:
        """The probe against each baseline by itself."""
        outcomes: dict[str, list[str]] = {"beats": [], "cannot be told from": [], "loses to": []}
        for name, lead in self.leads.items():
            is_ahead, is_behind = (lead.ci_low or 0) > 0, (lead.ci_high or 0) < 0
            outcomes["beats" if is_ahead else "loses to" if is_behind else "cannot be told from"].append(name)
        parts = [f"{outcome} {listing(names)}" for outcome, names in outcomes.items() if names]
        return [f"Alone, it {'; it '.join(parts)}."] if parts else []

    @computed_field(description="The verdict in words.")  # type: ignore[prop-decorator]
    @property
    def summary(self) -> str:
        probe, missing, gain = self.detectors["probe"], self.missing_baselines, self.gain
        reasons = listing(f"{count} {REASONS[reason]}" for reason, count in self.unlabelled.items())
        unlabelled = f"{self.unlabelled_share:.1%} of the rows had no label and are left out ({reasons})"
        meaning = _VERDICTS[self.verdict]
        if self.verdict == "beyond_baselines" and len(self.cost) == 1:
            meaning = "The probe beats chance, which is all that can be said without any baseline."
        sentences = [self._opening(unlabelled), meaning, f"Its AUC is {probe}."]
        if probe.ci_low is not None and probe.ci_low > 0.5 and len(self.cost) > 1:
            sentences.append(
                f"The baselines together reach {self.others[COMBINED].auc:.3f}, and it adds {gain.value:+.3f} "
                f"({interval(gain.ci_low, gain.ci_high) or 'no interval'})."
            )
            sentences += self._alone()
            if self.unscored:
                shares = listing(f"{share:.1%} for {name}" for name, share in self.unscored.items())
                sentences.append(
                    f"These comparisons leave out the rows that a baseline has no score for: {shares}."
                )
        if missing:
            sentences.append(f"The data lacks these baselines: {listing(missing)}.")
        if self.unlabelled_share <= MANY_UNLABELLED:
            sentences.append(f"{unlabelled}." if self.unlabelled else "Every row had a label.")
        return self._with_sources(sentences)

    def __str__(self) -> str:
        lines = [
            visible(self.summary),
            "",
            text_table(self._brief()),
            "The cost is extra model tokens for one example.",
        ]
        if self.cascade:
            lines += [
                "",
                "With the share of rows that the probe is least sure of handed on:",
                text_table(self.cascade),
            ]
        return "\n".join([*lines, *self._interval_note()])

    def _remarks(self) -> list[str]:
        return [self.summary]

    def _chart(self) -> Any:
        return charts.intervals(
            [row | {"name": row["detector"], "value": row["auc"]} for row in self._rows()]
        )
