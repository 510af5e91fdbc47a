"""`ingest judge`: a model labels the rows of a stored dataset. No states are rewritten."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from featurestore.catalog.slices import one_dataset
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import InputError, emit, needs_extra
from featurestore.opening import StoreLike, open_local
from featurestore.options import takes
from featurestore.storage.commits import now
from featurestore.storage.datasets import Dataset
from featurestore.storage.records import JudgeRecord
from featurestore.utils.display import visible
from featurestore.utils.hashing import digest
from featurestore.utils.progress import say
from featurestore.writing.relabelling import Label, commit_labels, stored_labels
from ingest.judges.base import lacking_verdicts
from ingest.judges.choosing import choose_judge
from ingest.judges.rubrics import Case, Rubric, cases_of, read_rubric
from ingest.options import JudgeOptions

_MEANING_CHARACTERS = 80
_FEWEST_REVERSED, _MANY_REVERSED = (
    3,
    0.25,
)  # a count and a share of the texts, from which on there is a warning


@dataclass(frozen=True)
class JudgeResult:
    """What `judge` did. It counts texts: a response, a statement, a step, a turn or a span, with all of its rows."""

    dataset: str
    """The dataset's name."""
    model: str
    """Its model."""
    judge: str
    """The judge's model."""
    status: str
    """`labelled`, or `unchanged` if the dataset had these labels already."""
    label_means: str
    """What label 1 means."""
    n_positive: int
    """Texts that the judge labelled 1."""
    n_negative: int
    """Texts that it labelled 0."""
    unlabelled: dict[str, int]
    """The other texts, by their `judge_note`."""
    n_reversed: int
    """Texts that had the other label before, in the same meaning."""
    n_asked: int
    """Texts that were put to the model in this call. The rest were cached, or equal to another."""

    def __str__(self) -> str:
        return visible(
            f"{self.dataset} ({self.status}): {self.n_positive + self.n_negative} texts are model-labelled by "
            f"{self.judge}, {self.n_positive} with 1 and {self.n_negative} with 0, and {sum(self.unlabelled.values())} "
            f"got no verdict. {self.n_reversed} earlier labels are reversed. Label 1 means {self.label_means}."
        )


@takes(JudgeOptions)
def judge(name: str, *, store: StoreLike = None, **options: Any) -> JudgeResult:
    """Have a model label a stored dataset. It sees the references where there are any, and its verdicts are cached.

    Args:
        name: The dataset.
        store: Where it is. Default: `FEATURESTORE`, else `./store`.

    Returns:
        How many texts got each label, and why the others got none.

    Raises:
        InputError: If the rows have no text, nothing says what to ask, or labels would give way to no verdict at all.
        FeatureStoreError: If a server stops answering. No label is changed, and the verdicts so far are kept.
    """
    asked, repository = JudgeOptions.of(options), open_local(store)
    snapshot = repository.snapshot()
    dataset = one_dataset(snapshot.datasets, name, asked.model)
    rubric, before = _rubric(dataset, asked), stored_labels(snapshot, dataset)
    texts = _texts(snapshot, dataset, before, rubric, asked.undecided)
    with needs_extra("ingest"):
        chosen = choose_judge(asked.judge, asked.judge_model, asked.concurrency, asked.device)
        record = JudgeRecord(**chosen.identity, rubric=rubric.describe())
        say(visible(f"Asking {record.model}: {record.rubric!r:.200}. Yes is label {rubric.yes_label}."))
        verdicts = chosen.verdicts((case for _, case in texts), rubric, asked.ask_again)
    key, is_same_meaning = (
        f"{record.model}#{digest(record.stored())[:6]}",
        rubric.label_means == dataset.metadata.label_means,
    )
    earlier = dataset.metadata.judges.values()
    is_same_question = is_same_meaning and (
        rubric.asks_if_right or all(judge.rubric == record.rubric for judge in earlier)
    )
    after = list(before) if is_same_meaning else [Label(None)] * len(before)
    outcomes, n_reversed = Counter[Any](), 0
    for (_, case), rows in texts.items():
        chance, note = verdicts[case].probability(rubric), verdicts[case].note
        label = Label(None, None, note) if chance is None else Label(int(chance > 0.5), key)
        outcomes[note or label.value] += 1
        n_reversed += is_same_meaning and {after[rows[0]].value, label.value} == {0, 1}
        for row in rows:
            # A request that failed says nothing against a label that answers the same question.
            if not (note == "failed" and is_same_question and before[row].value is not None):
                after[row] = label
    n_positive, n_negative = outcomes.pop(1, 0), outcomes.pop(0, 0)
    lacking = lacking_verdicts([verdicts[case] for _, case in texts])
    if not (n_positive or n_negative):
        if any(new.value != old.value for new, old in zip(after, before, strict=True)):
            raise InputError(f"{lacking} So no label was changed.")
        after = before
    is_changed = after != before or (not is_same_meaning and bool(n_positive or n_negative))
    if is_changed:
        note = f"{n_positive + n_negative} texts were model-labelled by {record.model} at {now()}."
        question = None if rubric.asks_if_right else record.rubric
        commit_labels(snapshot, dataset, after, rubric.label_means, note, {key: record}, question)
        repository.refresh()
    if lacking:
        but = ", but for those whose request failed, which keep any label that they had"
        emit(
            [
                f"{lacking} Their rows are unlabelled{but if 'failed' in outcomes and is_same_question else ''}."
            ]
        )
    if n_reversed >= max(_FEWEST_REVERSED, _MANY_REVERSED * len(texts)):
        remedy = "The ingest's command with --replace brings back the source's labels."
        emit(
            [
                f"The judge reverses the labels of {n_reversed} of {len(texts)} texts. Read some, since a small model "
                f"judges poorly. {remedy if dataset.metadata.made_by else '`featurestore relabel` sets yours again.'}"
            ]
        )
    return JudgeResult(
        dataset=dataset.name,
        model=dataset.model,
        judge=record.model,
        status="labelled" if is_changed else "unchanged",
        label_means=rubric.label_means if is_changed else dataset.metadata.label_means,
        n_positive=n_positive,
        n_negative=n_negative,
        unlabelled=dict(outcomes),
        n_reversed=n_reversed,
        n_asked=chosen.n_asked,
    )


def _rubric(dataset: Dataset, asked: JudgeOptions) -> Rubric:
    text, meant = None if asked.rubric is None else read_rubric(asked.rubric), dataset.metadata.label_means
    if asked.undecided:
        if "grade_note" not in dataset.metadata.extra_types or meant not in ("error", "true"):
            raise InputError(f"The labels of {dataset.name!r} are not a grader's. Leave --undecided out.")
        if asked.label_means not in (None, meant):
            raise InputError(f"With --undecided, label 1 goes on meaning {meant}. Leave --label-means out.")
        return Rubric(text, meant, asks_if_right=True)
    if text is None:
        return Rubric.for_meaning(asked.label_means or meant, dataset.metadata)
    # Labels are used together only if their meanings are equal, so a rubric that is cut short keeps a hash.
    words = " ".join(text.split())
    brief = (
        words if len(words) <= _MEANING_CHARACTERS else f"{words[:_MEANING_CHARACTERS]}… {digest(words)[:6]}"
    )
    return Rubric(text, asked.label_means or f'yes to "{brief}"', asks_if_right=False)


def _texts(
    snapshot: Snapshot, dataset: Dataset, labels: list[Label], rubric: Rubric, only_undecided: bool
) -> dict[tuple[str, Case], list[int]]:
    """The rows of each text that is to be judged, by its chain and its case."""
    stored = snapshot.rows(dataset)
    cases = cases_of(stored, dataset.states.prompt, with_references=True)
    if not any(cases):
        raise InputError(f"{dataset.title} has no text to judge. Store it with a column `text`.")
    texts: dict[tuple[str, Case], list[int]] = {}
    for row, case, label in zip(stored, cases, labels, strict=True):
        if case is None:
            continue
        grade_note = row["extra"].get("grade_note") if case.subject == "response" else None
        if only_undecided:  # but a label from `relabel` stays
            is_asked = grade_note == "undecided" and (label.value is None or bool(label.labelled_by))
        else:  # a response without a final answer is neither right nor wrong
            is_asked = not (rubric.asks_if_right and grade_note == "cut_off")
        if is_asked:
            texts.setdefault((row["chain_id"], case), []).append(row["row"])
    if any({labels[row].value for row in rows} >= {0, 1} for rows in texts.values()):
        raise InputError(
            f"{dataset.title} has both labels among the rows of one text, and a judge would give them all one. "
            "Store it with --read span, so that each span is judged by itself."
        )
    return texts
