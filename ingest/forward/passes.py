"""One batch through a model: no deeper than the last layer wanted, and keeping only the rows that are read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from featurestore.errors import InputError
from ingest.forward import attention
from ingest.forward.confidence import BatchConfidence
from ingest.forward.packing import Batch
from ingest.models.anatomy import Anatomy

LONG_CHAIN = 2048  # tokens, past which even a chain that runs alone has its attention computed in tiles


class _Finished(Exception):
    """The deepest layer that is wanted has been read."""


class Passes:
    """`run` is called inside `evaluating`.

    With `to_the_top`, a pass goes through the whole model, and its rows get the last layer's states as one more
    layer. Confidence is computed from those, so a comparison with a plain pass has to cover them.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        layers: Sequence[int],
        site: str,
        fixed_lengths: bool,
        to_the_top: bool = False,
    ) -> None:
        self.anatomy, self.layers, self.site = anatomy, list(layers), site
        self.fixed_lengths, self._to_the_top = fixed_lengths, to_the_top
        self.may_tile = attention.can_tile(anatomy) and not anatomy.shape.is_encoder
        self._is_hooked = site != "residual" or anatomy.first_depth is not None

    @contextmanager
    def _narrowing_the_last_mlp(self, wanted: Any) -> Iterator[None]:
        """After the deepest attention no token looks at another, so the MLP there runs on the `wanted` places alone."""
        depth = self.anatomy.last_layer if self._to_the_top else self.anatomy.depth(self.layers[-1])
        deepest, shapes = self.anatomy.decoder_layers[depth - 1], []

        def narrow(_: Any, args: tuple[Any, ...]) -> Any:
            if len(args) != 1 or args[0].ndim != 3:
                return None
            shapes.append(args[0].shape[:2])
            return args[0].index_select(1, wanted.to(args[0].device))

        def widen(_module: Any, _args: Any, output: Any) -> Any:
            if not shapes:
                return None
            whole = output.new_zeros(*shapes.pop(), output.shape[-1])
            return whole.index_copy_(1, wanted.to(output.device), output)

        with ExitStack() as hooks:
            mlp = getattr(deepest, "mlp", None)
            if mlp is not None and all(
                isinstance(part, torch.nn.Linear) or not list(part.parameters()) for part in mlp.children()
            ):
                hooks.enter_context(mlp.register_forward_pre_hook(narrow))
                hooks.enter_context(mlp.register_forward_hook(widen))
            yield

    def run(self, batch: Batch, confidence: BatchConfidence | None = None) -> Any:
        """(rows, layers, width), on the model's device."""
        device = self.anatomy.device
        inputs = {"input_ids": torch.from_numpy(batch.ids).to(device), "use_cache": False}
        gather, heard = self._gatherer(batch), []
        predictors = torch.from_numpy(confidence.places) if confidence else torch.empty(0, dtype=torch.long)
        top: list[Any] = []
        is_tree = batch.kind == "tree"
        if is_tree:
            inputs["position_ids"] = torch.from_numpy(batch.positions).to(device)[None]
            # Without a mask, transformers takes positions that start again for separate texts.
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"], dtype=torch.bool)
        elif self.anatomy.shape.is_encoder:
            lengths = torch.tensor([len(chain.needed) for chain in batch.chains[: len(batch.ids)]])
            inputs["attention_mask"] = (torch.arange(batch.ids.shape[1]) < lengths[:, None]).long().to(device)

        def listener(layer: int, states: Any) -> None:
            heard.append(gather(states))
            if layer == self.layers[-1] and not self._to_the_top:
                raise _Finished

        def top_listener(_: int, states: Any) -> None:
            top.append(states.reshape(batch.ids.size, -1))
            raise _Finished

        with ExitStack() as stack, suppress(_Finished):
            if self.may_tile and (is_tree or batch.ids.shape[1] > LONG_CHAIN):
                tiled = partial(attention.TiledMask, batch, self.fixed_lengths)
                stack.enter_context(attention.replaced(self.anatomy.model, tiled))
            if self._is_hooked:
                if is_tree:  # first, so that listeners hear all rows
                    wanted = torch.cat([torch.from_numpy(batch.reads()[0]), predictors]).unique()
                    stack.enter_context(self._narrowing_the_last_mlp(wanted.to(device)))
                stack.enter_context(self.anatomy.listening(self.layers, self.site, listener))
                if self._to_the_top:
                    stack.enter_context(
                        self.anatomy.listening([self.anatomy.last_layer], "residual", top_listener)
                    )
                self.anatomy.body(**inputs)
            else:
                hidden = self.anatomy.body(**inputs, output_hidden_states=True).hidden_states
                heard += [gather(hidden[layer]) for layer in self.layers]
        if len(heard) != len(self.layers):
            name = type(self.anatomy.model).__name__
            raise InputError(f"A {name} does not run each of its decoder layers once, so it cannot be read.")
        if top:  # in some models it is narrower than the layers below
            heard.append(gather(torch.nn.functional.pad(top[0], (0, heard[0].shape[1] - top[0].shape[1]))))
        if confidence:
            confidence.measure(self.anatomy.head, top[0][predictors.to(top[0].device)])
        return torch.stack(heard, dim=1)

    def _gatherer(self, batch: Batch) -> Callable[[Any], Any]:
        """From a layer's states to the batch's rows. It copies, so that the rest can be freed."""
        device, width = self.anatomy.device, self.anatomy.config.hidden_size
        places, counts = (torch.from_numpy(array).to(device) for array in batch.reads())
        pooled = len(places) > len(counts)
        owners = torch.repeat_interleave(counts) if pooled else None

        def gather(states: Any) -> Any:
            if states.numel() != batch.ids.size * width:
                raise InputError(
                    f"A layer's states have shape {tuple(states.shape)}, not one vector of the model's width "
                    "for each token. Leave that layer out with --layers."
                )
            rows = states.reshape(batch.ids.size, -1).index_select(0, places.to(states.device)).to(device)
            if not pooled:
                return rows
            sums = torch.zeros(len(counts), width, device=device).index_add_(0, owners, rows.float())
            return sums / counts[:, None]

        return gather
