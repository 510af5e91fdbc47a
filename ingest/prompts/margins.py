"""The white space and special tokens around a text, which must not move the place where it is read.

Most datasets have none, apart from strays. Some have the same on purpose, as prompts that are already in a chat
template do. So every text, in an ingest and in scoring, is given the margins that most of the dataset's have.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ingest.grading.answers import END_TOKEN
from ingest.layouts.chains import Chain

_BEFORE = re.compile(r"(\s|\ufeff|<s>|<bos>|<\|begin_of_text\|>)*")
_AFTER = re.compile(rf"({END_TOKEN.pattern}|<pad>|<\|\w*pad\w*\|>)\Z")


def parted(text: str) -> tuple[str, str, str]:
    """What stands before the text itself, that text, and what follows it."""
    core = text.rstrip()
    while token := _AFTER.search(core, max(0, len(core) - 50)):
        core = core[: token.start()].rstrip()
    start = _BEFORE.match(core).end()  # type: ignore[union-attr]
    return text[:start], core[start:], text[len(core) :]


def usual_margins(chains: Sequence[Chain]) -> list[str] | None:
    """What more than half of the texts have before them and after them. None if that is nothing."""
    befores, afters = Counter[str](), Counter[str]()
    for chain in filter(_is_evened, chains):
        before, _, after = parted(chain.messages[-1]["content"] if chain.messages else chain.text)
        befores["" if chain.messages else before] += 1
        afters[after.replace("\r\n", "\n")] += 1
    margins = [next((m for m, n in side.items() if n > len(chains) / 2), "") for side in (befores, afters)]
    return margins if any(margins) else None


def evened(chain: Chain, margins: Sequence[str] | None) -> Chain:
    """With these margins, and a line feed at each line's end. Of a conversation, only the very end changes."""
    before, after = margins or ("", "")
    if not _is_evened(chain):
        return chain
    if chain.messages:
        *earlier, last = chain.messages
        content = "".join(parted(last["content"])[:2])
        return replace(chain, messages=[*earlier, {**last, "content": content and content + after}])
    stray, core, _ = parted(chain.text)
    text = before + core.replace("\r\n", "\n") + after
    if text == chain.text:
        return chain
    question = core[: max(0, (chain.reply_start or 0) - len(stray))].replace("\r\n", "\n")
    return replace(chain, text=text, reply_start=chain.reply_start and len(before + question))


def _is_evened(chain: Chain) -> bool:
    """Spans and token ids say exactly where to read."""
    return not (chain.spans or chain.input_ids)
