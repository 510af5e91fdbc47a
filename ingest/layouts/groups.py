"""Groups: the question that a chat belongs to, and `--n`, a seeded sample in whole groups."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from featurestore.utils.hashing import text_hash
from ingest.layouts.chains import Chain
from ingest.layouts.messages import usual_role
from ingest.readers import limits

# A short turn that has no other words is a greeting.
_SMALL_TALK = re.compile(
    r"hi|hello|hey|hiya|howdy|greetings|yo|good|morning|afternoon|evening|day|there|again|assistant|friend|how|are"
    r"|is|it|going|doing|today|what|s|up|you|can|could|may|will|would|i|me|we|ask|help|have|got|need|a|an|some|one"
    r"|quick|question|questions|something|with|to|your|please|thanks|thank|ok|okay|ready|nice|meet|let|start|begin"
    r"|hola|bonjour|salut|hallo|ciao|olá|привет|你好|こんにちは"
)


def stock_turns(chats: Iterable[Chain]) -> set[str]:
    """Return the turns that over a fifth of the chats have before going different ways, such as few-shot examples."""
    all_turns, sequels = [_user_turns(chat) for chat in chats], defaultdict(list)
    for turns in all_turns:
        for at, turn in enumerate(turns[:-1], 1):
            sequels[turn].append(hash(tuple(turns[at:])))
    return {turn for turn, rest in sequels.items() if len(rest) > len(all_turns) / 5 and len(set(rest)) > 2}


def chat_question(chat: Chain, stock: set[str]) -> str:
    """Return a chat's first user turn that is neither a greeting nor a stock opening. It may have none."""
    *earlier, last = _user_turns(chat) or [""]
    return next((turn for turn in earlier if turn not in stock), last)


def _user_turns(chat: Chain) -> list[str]:
    turns = (turn["content"].strip() for turn in chat.messages or () if usual_role(turn["role"]) == "user")
    return [text for text in turns if not _is_greeting(text)]


def _is_greeting(text: str) -> bool:
    return len(text) < 100 and all(map(_SMALL_TALK.fullmatch, re.findall(r"\w+", text.lower())))


def sample(chains: Iterable[Chain], n: int, seed: int) -> list[Chain]:
    """Return the fewest groups, in the order of their hashes, that hold `n` chains. Chains keep their order.

    A group's rank depends only on its name and the seed, so a larger `n` extends the sample, and rows
    added to the source can only push groups off its end. For the same reason a group that is pushed off never
    returns, and only the sample so far need be in memory.
    """
    groups: dict[str, list[tuple[int, Chain]]] = {}
    ranks: list[tuple[int, str]] = []  # a heap, with the last group on top
    sizes: Counter[str] = Counter()
    n_chains = memory = 0
    for index, chain in enumerate(chains):
        if chain.group not in groups:
            rank = -int(text_hash(f"sample {seed} {chain.group}"), 16), chain.group
            if n_chains >= n and rank < ranks[0]:
                continue
            heapq.heappush(ranks, rank)
        groups.setdefault(chain.group, []).append((index, chain))
        size = limits.memory_of([chain.text, chain.messages, chain.input_ids, chain.extra])
        sizes[chain.group] += size
        n_chains, memory = n_chains + 1, memory + size
        while n_chains - len(groups[ranks[0][1]]) >= n:
            _, last = heapq.heappop(ranks)
            n_chains, memory = n_chains - len(groups.pop(last)), memory - sizes.pop(last)
        limits.check("The sample", memory, limits.MAX_BYTES, "bytes", "Lower --n, or name smaller groups.")
    return [chain for _, chain in sorted(member for members in groups.values() for member in members)]
