"""States and confidence that decoding has computed anyway, kept so that a response needs no second pass."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from featurestore.storage.states import Floats
from ingest.forward import self_check
from ingest.forward.confidence import Confidence, normalise, summarise
from ingest.forward.decoding import Tap
from ingest.forward.extractor import Extractor
from ingest.grading.answers import REASONING_END
from ingest.models.anatomy import Anatomy
from ingest.models.shapes import rescaled_past
from ingest.prompts.responses import ResponseText
from ingest.prompts.tokens import TokenChain, tokens_hash

_RECENT = 5  # tokens whose states are held, since a stop string may cut the response back to one of them
_TAG_CHARACTERS = 40  # enough to hold a tag that closes reasoning


class Recording:
    """What is known of one response while it is written. It holds states only at tokens that may be read."""

    def __init__(self, n_prompt: int, recordings: Recordings) -> None:
        self._n_prompt, self._recordings = n_prompt, recordings
        self._kept = [n_prompt - 1, n_prompt]  # positions, and after them that of the end of reasoning
        self._states: dict[int, Any] = {}  # (layers, width), by position
        # The log-probability and entropy of the likeliest first token, and then of each token that was chosen.
        self._scores: list[tuple[float, float]] = []
        self._is_finished = False

    @property
    def tap(self) -> Tap:
        return Tap(self._recordings.layers, self._recordings.site, self._hear)

    def _hear(self, position: int, states: Any) -> None:
        if not self._is_finished:
            self._states[position] = states.clone()
            for at in [at for at in self._states if at <= position - _RECENT and at not in self._kept]:
                del self._states[at]

    def begin(self, logits: Any) -> None:
        """Take the logits after the prompt."""
        self._score(logits, int(logits.argmax()))

    def follow(self, text: ResponseText, logits: Any) -> None:
        """Take the token that was just added to the text, and the logits from which it was chosen."""
        self._score(logits, text.ids[-1])
        n_old = len(text.text) - len(text.pieces[-1])
        if any(tag.end() > n_old for tag in REASONING_END.finditer(text.text, n_old - _TAG_CHARACTERS)):
            self._kept[2:] = [self._n_prompt + len(text.ids) - 1]

    def _score(self, logits: Any, token: int) -> None:
        top, log_total, entropy = normalise(logits[None].clone())[0].tolist()
        self._scores.append((float(logits[token]) - top - log_total, entropy))

    def finish(self, chain: list[int]) -> None:
        """`chain` is the prompt with what is kept of the response."""
        if positions := sorted({*self._kept, len(chain) - 1} & self._states.keys()):
            states = torch.stack([self._states[at] for at in positions]).float().numpy()
            self._recordings.add(chain, self._n_prompt, np.array(positions), states, np.array(self._scores))
        self._states, self._scores, self._is_finished = {}, [], True


class Recordings:
    """Those of finished responses, in a temporary file that takes at most a quarter of its disk's free space.

    They are only a short cut: a chain that is not here, or lacks one of its read points, gets a pass.
    """

    def __init__(self, layers: Sequence[int], site: str) -> None:
        self.layers, self.site = tuple(layers), site
        self._offsets: dict[tuple[str, int], int] = {}  # by a chain's tokens and the length of its prompt
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._most_bytes = shutil.disk_usage(tempfile.gettempdir()).free // 4
        weakref.finalize(self, self._file.close)

    @staticmethod
    def suit(model: Any) -> bool:
        """Not on a GPU, where a pass is cheap and each row's numbers would be a copy to wait for.

        Nor for a model whose states at early tokens change as the text grows.
        """
        anatomy = Anatomy(model)
        is_causal = not rescaled_past(anatomy.config)
        return anatomy.device.type == "cpu" and is_causal and anatomy.first_depth is not None

    def add(self, chain: list[int], n_prompt: int, *arrays: Any) -> None:
        """Its positions, states and scores. Values that are not finite are left for the pass to report."""
        offset = self._file.seek(0, 2)
        if offset >= self._most_bytes or not all(np.isfinite(array).all() for array in arrays):
            return
        try:
            for array in arrays:
                np.save(self._file, array)
        except OSError:  # something else has filled the disk
            self._most_bytes = 0
        else:
            self._offsets[tokens_hash(np.array(chain)), n_prompt] = offset

    def run(
        self,
        extractor: Extractor,
        chains: Sequence[TokenChain],
        out: Floats,
        advance: Callable[[int], None],
        confidence: Confidence | None,
    ) -> None:
        """As `Extractor.run`. The longest recorded chain gets a pass too, and if it differs there, so do all."""
        recorded, others = list[TokenChain](), list[TokenChain]()
        for chain in chains:
            (recorded if self._write(chain, out, confidence) else others).append(chain)
        if not recorded:
            return extractor.run(others, out, advance, confidence)
        *recorded, longest = sorted(recorded, key=lambda chain: len(chain.needed))
        model, decoded = extractor.anatomy.model, torch.from_numpy(out[longest.rows])
        extractor.run([*others, longest], out, advance, confidence)
        difference = self_check.difference(model, decoded, torch.from_numpy(out[longest.rows]))
        if difference <= self_check.tolerance(model):
            return advance(sum(len(chain.rows) for chain in recorded))
        extractor.say(
            f"Decoding's states differ from a plain pass by {difference:.1e}, so a pass's are stored."
        )
        self._offsets.clear()
        return extractor.run(recorded, out, advance, confidence)

    def _write(self, chain: TokenChain, out: Floats, confidence: Confidence | None) -> bool:
        """Whether all of the chain's rows were recorded, and are now written."""
        assert chain.scored is not None
        n_prompt = int(chain.scored[0, 0])
        if (offset := self._offsets.get((tokens_hash(chain.ids), n_prompt))) is None:
            return False
        self._file.seek(offset)
        positions, states, scores = (np.load(self._file) for _ in range(3))
        if not np.isin(chain.ends, positions).all():
            return False
        out[chain.rows] = states[np.searchsorted(positions, chain.ends)]
        if confidence is not None:
            for row, n_written in zip(chain.rows, chain.ends + 1 - n_prompt, strict=True):
                confidence[row] = summarise(scores[1 : n_written + 1] if n_written else scores[:1])
        return True
