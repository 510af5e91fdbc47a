"""Judges that run on this machine."""

import heapq
import math
import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import cached_property
from itertools import islice
from typing import Any

from featurestore.errors import InputError, NotFiniteError
from featurestore.utils.progress import say
from ingest.forward.decoding import Decoder, Writer
from ingest.grading.answers import reasoning_end
from ingest.judges.base import Judge, Keep, Verdict
from ingest.judges.rubrics import Case, Rubric, escaped
from ingest.models import devices, loading
from ingest.models.entailment import Entailment
from ingest.models.identity import TOKENIZER_FILES, ModelRef
from ingest.prompts.chats.template import ChatTemplate
from ingest.prompts.responses import ResponseText, open_ended
from ingest.prompts.settings import Prompt, PromptSettings, Unreadable
from ingest.prompts.yes_no import answer_logprobs, answer_tokens

_LEAST_SHARE = 0.1  # of the next token's probability, that yes and no must have together to be a verdict
_MOST_TOKENS = 2048  # of reasoning
_MOST_MARKUP = 8  # tokens such as ** before the verdict
_PROMPTS_AT_ONCE = 2048
_MOST_REFERENCES = 3  # TriviaQA lists 14 for a question on average


class _LocalJudge(Judge):
    def __init__(self, ref: ModelRef) -> None:
        self.identity = {"model": ref.name, "weights_id": ref.weights_id}
        self._tokenizer_id = ref.files_id(TOKENIZER_FILES)


class InstructJudge(_LocalJudge):
    """Reads P(yes) / (P(yes) + P(no)) where the reply begins. A model that must reason first does so greedily."""

    def __init__(self, ref: ModelRef, device: str | None) -> None:
        super().__init__(ref)
        self._model = model = loading.Model(ref, devices.default_dtype(device), device)
        self._context, self._tokenizer = model.shape.context or math.inf, model.tokenizer
        if not self._tokenizer.chat_template:
            raise InputError(
                f"{ref.name} has no chat template and no class named entailment, so it cannot judge. Choose an "
                "instruction-tuned model or an entailment model."
            )
        settings = PromptSettings("chats", "last", chat=True, chat_args={"enable_thinking": False})
        self._template, self._answers = (
            ChatTemplate(self._tokenizer, settings),
            answer_tokens(self._tokenizer),
        )

    def _request(self, case: Case, rubric: Rubric) -> Any:
        return rubric.messages(case), self._tokenizer_id, self._model.dtype

    @cached_property
    def _special(self) -> re.Pattern[str]:
        """This tokenizer's control tokens, however they are spelled."""
        added = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, added)) or "(?!)")

    def _prompt(self, case: Case, rubric: Rubric) -> Prompt:
        for with_system in (True, False):
            *earlier, last = rubric.messages(case, with_system)
            last["content"] = self._special.sub(lambda token: escaped(token[0]), last["content"])
            try:
                text = self._template.apply({"messages": [*earlier, last]})
            except Unreadable as reason:
                if not with_system:
                    raise InputError(f"{self.identity['model']} cannot be asked: {reason}") from None
                continue
            if all(message["content"] in text for message in earlier):  # some templates drop a system turn
                break
        return Prompt(text, [], [], True)

    def _ask(self, cases: list[Case], rubric: Rubric, keep: Keep, is_known_to_work: bool) -> None:
        decoder = Decoder(self._model.weights, None, say)
        for start in range(0, len(cases), _PROMPTS_AT_ONCE):
            portion, fitting = cases[start : start + _PROMPTS_AT_ONCE], {}
            prompts = open_ended([self._prompt(case, rubric) for case in portion], self._tokenizer)
            for case, tokens in zip(portion, prompts, strict=True):
                if len(tokens.ids) > self._context:
                    keep(case, Verdict(None, "too_long"))
                else:
                    fitting[case] = self._write(tokens.ids.tolist())
            asked = list(fitting)
            for at, verdict in decoder.run(list(fitting.values())):
                keep(asked[at], verdict)

    def _write(self, prompt: Sequence[int]) -> Writer[Verdict]:
        logits = yield prompt
        reply, n_markup = ResponseText(self._tokenizer, prompt), 0
        while True:
            if logits.isnan().any():
                raise NotFiniteError(f"The logits of {self.identity['model']} are NaN. Choose another judge.")
            n_tokens, token = len(prompt) + len(reply.ids), int(logits.argmax())
            is_reasoning = reasoning_end(reply.text, reply.starts_in_reasoning) is None
            reply.add(token)
            start = reasoning_end(reply.text, reply.starts_in_reasoning)
            is_markup = not is_reasoning and start is not None and not reply.text[start:].strip("* \n")
            n_markup += is_markup
            if not is_reasoning and start is not None and (not is_markup or n_markup > _MOST_MARKUP):
                yes, no = map(math.exp, answer_logprobs(logits, self._answers))
                if yes + no >= _LEAST_SHARE:
                    return Verdict(yes / (yes + no), None, n_tokens)
                break
            if token in self._model.end_tokens or len(reply.ids) > _MOST_TOKENS or n_tokens >= self._context:
                break
            logits = yield [token]
        return Verdict(None, "unparsable", n_tokens, repr(reply.text[-80:] + "…"))


class EntailmentJudge(_LocalJudge):
    """A response is right if it entails a reference. A user's rubric is a statement that the text may entail."""

    def __init__(self, ref: ModelRef, device: str | None) -> None:
        super().__init__(ref)
        self._model = Entailment(ref, device)
        self._at_once = 8 if devices.choose_device(device) == "cpu" else 256  # a few seconds of work

    def _request(self, case: Case, rubric: Rubric) -> Any:
        return _pairs(case, rubric), rubric.asks_if_right, self._tokenizer_id

    def _ask(self, cases: list[Case], rubric: Rubric, keep: Keep, is_known_to_work: bool) -> None:
        cases = sorted(cases, key=lambda case: len(case.context) + len(case.text))
        for start in range(0, len(cases), self._at_once):
            pairs = {case: _pairs(case, rubric) for case in cases[start : start + self._at_once]}
            flat = [pair for some in pairs.values() for pair in some]
            # Few texts strictly entail a description of them, so there the neutral class would always win.
            scores = iter(self._model.probabilities(flat, neutral=rubric.asks_if_right).tolist())
            for case, some in pairs.items():
                chances = list(islice(scores, len(some)))
                if not chances or any(map(math.isnan, chances)):
                    keep(case, Verdict(None, "too_long" if chances else "no_reference"))
                else:
                    keep(case, Verdict(max(chances), None, sum(map(self._model.n_tokens, some))))


def _pairs(case: Case, rubric: Rubric) -> list[tuple[str, str]]:
    """Premises and hypotheses, of which the likeliest counts."""
    if rubric.text and (rubric.asks_if_right or rubric.text.endswith("?")):
        raise InputError(
            "An entailment model follows no instructions and answers no questions. Give it a --rubric that is a "
            "statement, such as 'This text is about money.', without --undecided; or choose an instruct model."
        )
    whole = (
        f"Question: {case.context}\nAnswer: {case.text}"
        if case.subject == "response"
        else case.context + case.text
    )
    if rubric.text:
        return [(whole, rubric.text)]
    return [(whole, f"The answer is {reference}.") for reference in _closest_references(case)]


def _closest_references(case: Case) -> list[str]:
    """The first, and the others with the longest run of characters in the answer. Each costs a pass."""
    first, *others = {text.casefold(): text for text in case.references}.values() or [""]
    matcher = SequenceMatcher(b=case.text.casefold(), autojunk=False)

    def overlap(reference: str) -> int:
        matcher.set_seq1(reference.casefold())
        return matcher.find_longest_match().size

    return [first, *heapq.nlargest(_MOST_REFERENCES - 1, others, key=overlap)] if first else []
