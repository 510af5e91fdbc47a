"""`p_true` for a dataset that is already stored."""

import numpy as np

from featurestore.writing.baseline_scores import Scores
from ingest.detectors.base import Detector, Subject
from ingest.forward.p_true import PTrue, question_for
from ingest.prompts.chats.template import ChatTemplate
from ingest.prompts.plan import portions
from ingest.prompts.responses import open_ended
from ingest.prompts.settings import Prompt, PromptSettings
from ingest.prompts.tokens import tokens_hash
from ingest.prompts.yes_no import around_turns
from ingest.workers.responding import stored_ids

_CHARACTERS_AT_ONCE = 2**19


class StoredPTrue(Detector):
    """A response is judged whole, with the very tokens that the model wrote, and other text up to the read point."""

    name = "p_true"

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        prompt, self._model = subject.dataset.states.prompt, subject.model()
        self._settings = PromptSettings(**{"kind": "statements", "read": "last", **prompt})
        self._asking = PTrue.of(self._model, self._settings)
        self.settings = self._asking.settings
        self._turns = around_turns(self._model.tokenizer, self._settings, 2)
        self._to_reply = ChatTemplate(self._model.tokenizer, self._settings).around(["user"])[-1]

    def measure(self) -> Scores:
        subject, asking = self.subject, self._asking
        if self._settings.kind == "responses":
            keys = [row["chain"]["tokens_hash"] for row in subject.rows]
            chains = stored_ids(subject.snapshot, subject.dataset, set(keys))
            prompts, cost = {key: np.array(ids + asking.ids, np.int32) for key, ids in chains.items()}, None
        else:
            places, prompts, key_at = self._judged(), {}, {}
            texts = {row["chain_id"]: row["chain"]["prompt"] for row in subject.rows}
            for part in portions(
                dict.fromkeys(places), lambda place: len(texts[place[0]]), _CHARACTERS_AT_ONCE
            ):
                asked = [Prompt(self._asked(texts[chain][:end]), [], []) for chain, end in part]
                for place, tokens in zip(part, open_ended(asked, self._model.tokenizer), strict=True):
                    key_at[place] = tokens_hash(tokens.ids)
                    prompts[key_at[place]] = tokens.ids
            keys = [key_at[place] for place in places]
            # Plain text is read afresh inside the chat template, whereas a follow-up could use the chain's cache.
            is_afresh = self._turns and not self._settings.chat
            cost = float(np.mean([len(prompts[key]) for key in keys])) if is_afresh else None
        values = self.resumed(asking, prompts, self._model.ref, "texts")
        return asking.scores([values[key] for key in keys], cost)

    def _judged(self) -> list[tuple[str, int | None]]:
        """Each row's chain, and where its text ends. The tokens of `--read every` share their step's end."""
        rows = self.subject.rows
        if self._settings.read != "every":
            return [(row["chain_id"], row["char_end"]) for row in rows]
        ends = {(row["chain_id"], row["step"]): row["char_end"] for row in rows}
        return [(row["chain_id"], ends[row["chain_id"], row["step"]]) for row in rows]

    def _asked(self, text: str) -> str:
        follow_up, turns = self._asking.follow_up, self._turns
        if turns and self._settings.chat:
            # A read point may lie past the end of a turn, or at the start of a reply that never came.
            text = text.removesuffix(self._to_reply)
            overlap = max(size for size in range(len(follow_up)) if text.endswith(follow_up[:size]))
            return text + follow_up[overlap:]
        is_rendered = any(token in text for token in self._model.tokenizer.all_special_tokens)
        if turns and not is_rendered:
            return f"{turns[0]}{text.strip()}\n\n{question_for(self._settings.kind)}{turns[1]}"
        return text + follow_up
