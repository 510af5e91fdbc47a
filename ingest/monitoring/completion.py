"""One reply to a conversation under all of a model's probes, as a row of the decoder.

The model is given the client's conversation, whatever the probes were trained on. A probe's verdict is that of the
finished conversation, read as `Monitor.score` reads it. Where its tokens differ from those that were written, the row
is rewound to where they part, and the model takes the rest.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from featurestore.errors import InputError
from ingest.forward.decoding import Hook, Rewind, Writer
from ingest.forward.packing import shared_length
from ingest.layouts.chains import Chain
from ingest.layouts.messages import usual_role
from ingest.monitoring import drafts, records
from ingest.monitoring.batch import locate_conversation
from ingest.monitoring.live import DraftStates, Follower, LiveChain, TokenStates, one_blas_thread
from ingest.monitoring.reader import ProbeReader
from ingest.monitoring.replies import Reply, ReplyOptions
from ingest.prompts.plan import check_tokens
from ingest.prompts.read_points import Located
from ingest.prompts.settings import Unreadable

FinishReason = Literal["stop", "length", "content_filter"]
Verdict = dict[
    str, Any
]  # `score`, `probability` and `flagged`, with `predicted` or `error` where there is one

# Templates put empty reasoning before a reply that has none, move or drop what precedes a closing tag, or join lines.
_SAMPLE_REPLIES = ("It is so.", "It is  so.\n\n\nOr not.</think>It is.")


class Completed(NamedTuple):
    finish_reason: FinishReason
    n_tokens: int  # that were written, sent or not
    probes: dict[str, Verdict]


class ChatPrompt(NamedTuple):
    """A conversation, and the probes that are to score the reply.

    Attributes:
        ids: What the model is given.
        unreadable: Why each of the model's other probes reads no conversation.
    """

    chain: Chain
    ids: list[int]
    tokenizer: Any
    end_tokens: Sequence[int]
    readers: Sequence[ProbeReader]
    unreadable: Mapping[str, str]


class Completion:
    """With `stop_on_flag`, text is sent only once every binary probe has passed it.

    Args:
        send: Is given the reply's text, in pieces.
    """

    def __init__(
        self, prompt: ChatPrompt, options: ReplyOptions, stop_on_flag: bool, send: Callable[[str], None]
    ) -> None:
        self._prompt, self._options, self._send = prompt, options, send
        self._reply, self._n_sent = Reply(prompt.tokenizer, options.stop), 0
        self._ids = list(prompt.ids)  # that the model has taken
        self._heard = {_place(reader): TokenStates(reader.shape.width) for reader in prompt.readers}
        self._verdicts = {name: _unscored(reason) for name, reason in prompt.unreadable.items()}
        self._guards = [reader for reader in prompt.readers if stop_on_flag and reader.probe.task == "binary"]
        followers = [self._follower(reader) for reader in self._guards if reader.reads_reply]
        self._followers, self._n_followed = [follower for follower in followers if follower], 0
        self._sends_early = all(follower and _keeps_replies(follower.draft) for follower in followers)

    @property
    def hooks(self) -> list[Hook]:
        return [Hook(*place, states.hear, only_reads=True) for place, states in self._heard.items()]

    def writer(self) -> Writer[Completed]:
        prompt, reply, options = self._prompt, self._reply, self._options
        logits = yield prompt.ids
        for reader in self._guards:
            if not reader.reads_reply:
                yield from self._score(reader)
        if self._ids != prompt.ids:
            logits = yield self._rewind(prompt.ids)
        for follower in self._followers:
            follower.begin()
        draw, n_tokens = options.drawer(prompt.ids), 0
        reason: FinishReason = "stop"
        while not self._is_blocked():
            token, n_tokens = draw(logits), n_tokens + 1
            if token in prompt.end_tokens:
                break
            reply.add(token)
            if reply.is_stopped or n_tokens == options.max_tokens:
                reason = "stop" if reply.is_stopped else "length"
                break
            if self._sends_early and not self._followers:
                self._send_until(reply.n_certain)
            self._ids.append(token)
            logits = yield [token]
            if self._followers:
                self._follow()
        reply.end()
        for reader in prompt.readers:
            if reader.probe.name not in self._verdicts:
                yield from self._score(reader)
        for follower in self._followers:
            if follower.chain.flagged:
                self._verdicts[follower.draft.reader.probe.name]["flagged"] = True
        if self._is_blocked():
            reason = "content_filter"
        else:
            self._send_until(reply.n_certain)
        return Completed(reason, n_tokens, dict(sorted(self._verdicts.items())))

    def _follower(self, reader: ProbeReader) -> Follower | None:
        """None unless the probe can test each token or line of this reply as it is written."""
        if reader.probe.token_choice.why_not(live=True):
            return None
        with suppress(InputError):  # it has no live threshold, or its read points are known only afterwards
            draft = drafts.from_prompt(self._prompt.chain, reader)
            if draft.is_tested_as_it_grows and draft.tokens.ids.tolist() == self._prompt.ids:
                states = DraftStates(draft, self._heard[_place(reader)])
                return Follower(states, LiveChain(states))
        return None

    def _follow(self) -> None:
        """Test the tokens that are certain to be part of the reply, and send those that every probe has passed."""
        reply = self._reply
        while self._n_followed < len(reply.ids) and reply.ends[self._n_followed + 1] <= reply.n_certain:
            for follower in self._followers:
                follower.write(reply.ids[self._n_followed])
            self._n_followed += 1
        if self._sends_early:
            self._send_clean()

    def _send_clean(self) -> None:
        """Only tokens that the finished text will have too, since its verdict is of its own states."""
        reply = self._reply
        n_clean = min(follower.n_clean for follower in self._followers) - len(self._prompt.ids)
        n_tokens = max(0, min(n_clean, reply.n_usual()))
        end = reply.ends[n_tokens]
        # White space is trimmed from a finished reply, unless text follows it.
        if end <= self._n_sent or reply.text[end - 1 : reply.n_certain].isspace():
            return
        begins_line = not self._n_sent or "\n" in reply.text[self._n_sent : end]
        if begins_line and not self._stays_as_written(n_tokens):
            self._sends_early = False
        else:
            self._send_until(end)

    def _stays_as_written(self, n_tokens: int) -> bool:
        """A template may trim a reply's beginning, a tokenizer join it to the prompt, and steps lose their margins."""
        ids, text = self._ids[: len(self._prompt.ids) + n_tokens], self._reply.text
        finished = (_if_finished(self._prompt.chain, text, each.draft.reader) for each in self._followers)
        return all(located and located.tokens.ids[: len(ids)].tolist() == ids for located in finished)

    def _is_blocked(self) -> bool:
        """By a flag, or by a text that a probe could not test."""
        verdicts = (self._verdicts.get(reader.probe.name) for reader in self._guards)
        return any(follower.chain.flagged for follower in self._followers) or any(
            verdict["flagged"] is not False for verdict in verdicts if verdict
        )

    def _send_until(self, n_characters: int) -> None:
        if n_characters > self._n_sent:
            self._send(self._reply.text[self._n_sent : n_characters])
            self._n_sent = n_characters

    def _rewind(self, ids: list[int]) -> Rewind:
        """To have the model take `ids` in place of the row's tokens."""
        n_kept = min(shared_length(np.array(self._ids), np.array(ids)), len(ids) - 1)
        for states in self._heard.values():
            states.cut(n_kept)
        self._ids = list(ids)
        return Rewind(n_kept, ids[n_kept:])

    def _score(self, reader: ProbeReader) -> Writer[None]:
        name = reader.probe.name
        try:
            located = locate(self._prompt.chain, self._reply.text, reader)
        except (Unreadable, InputError) as reason:
            self._verdicts[name] = _unscored(f"The probe cannot read this conversation: {reason}")
            return
        if not (located and located.points):
            self._verdicts[name] = {"score": None, "probability": None, "flagged": False}
            return
        ids = _needed(located).tolist()
        if ids != self._ids[: len(ids)]:
            yield self._rewind(ids)
        with one_blas_thread():
            states = self._heard[_place(reader)].at(located.points)
            self._verdicts[name] = records.chain_verdict(states, reader)


def locate(chain: Chain, reply: str, reader: ProbeReader) -> Located | None:
    """Where the probe reads a conversation with this reply. None if that has no turn of those that it reads.

    Raises:
        Unreadable: If it cannot read such a conversation.
    """
    answered = replace(chain, messages=[*(chain.messages or ()), {"role": "assistant", "content": reply}])
    if not reader.reads_reply:
        roles = {usual_role(message["role"]) for message in chain.messages or ()}
        if reader.kind == "chats" and not roles & reader.roles:
            return None
        located = locate_conversation(chain, reader)
    elif reply.strip():
        located = locate_conversation(answered, reader)
    else:
        for each in (answered, chain):
            with suppress(Unreadable):
                located = locate_conversation(each, reader)
                break
        else:
            return None
    check_tokens(_needed(located), reader.shape)
    return located


def _needed(located: Located) -> Any:
    return located.tokens.ids[: max((point.token_index + 1 for point in located.points), default=0)]


def _keeps_replies(draft: drafts.Draft) -> bool:
    """Whether the chat template shows a finished reply as it was written, right after its prompt."""
    for sample in _SAMPLE_REPLIES:
        if not (located := _if_finished(draft.chain, sample, draft.reader)):
            return False
        before, shown, _ = located.prompt.text.rpartition(sample)
        if before not in (draft.text, f"{draft.text} ") or len(before + shown) not in located.tokens.ends:
            return False
    return True


def _if_finished(chain: Chain, reply: str, reader: ProbeReader) -> Located | None:
    with suppress(Unreadable, InputError):
        return locate(chain, reply, reader)
    return None


def _place(reader: ProbeReader) -> tuple[int, str]:
    return reader.probe.layer, reader.probe.site


def _unscored(reason: str) -> Verdict:
    return {"score": None, "probability": None, "flagged": None, "error": reason.rstrip(".") + "."}
