"""What a running PyTorch model offers beyond activations: attention, gradients and patches."""

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import torch

from twinlens.errors import InputError, Undefined
from twinlens.sources import hooks, pooling
from twinlens.sources.attention_watch import AttentionWatch
from twinlens.sources.interventions import Site, tapping
from twinlens.sources.live import Live, Piece
from twinlens.subjects import LOGITS, Batch, Living, Rows, draws


class LivingModel(Live, Living):
    same_tokens = True

    @cached_property
    def attention_layers(self) -> list[str]:
        first = self.probe.first
        return list(self._attention(self.probe.model.encode(first.content), len(first.numbers)))

    @property
    def totals(self) -> list[str]:
        return self.probe.model.totals(self.probe.first.content)

    @property
    def position_fault(self) -> str:
        return "" if self.same_tokens else "the models do not cut the inputs into the same tokens"

    @property
    def positions_per_row(self) -> int:
        most = max(prod(self.probe.positions(name)) for name in self.probe.shapes)
        return 1 if self.pool == "positions" else most

    def _pieces(self, batch: Batch) -> Iterator[tuple[Piece, Any]]:
        return ((piece, self.probe.model.encode(piece.part.content)) for piece in batch.content)

    def _real(self, x: Any, given: Any) -> np.ndarray:
        """Examples × positions, for an activation in one of `pooling`'s layouts."""
        shape = (len(x), 1 if x.ndim == 2 else x.shape[1] if x.ndim == 3 else prod(x.shape[2:]))
        real = None if x.ndim == 2 else self.real(given, shape[1], shape[0])
        return np.ones(shape, bool) if real is None else real

    def _own_rows(self, x: np.ndarray, given: Any, piece: Piece) -> Rows:
        real = self._real(x, given)
        return Rows(pooling.by_position(x)[real], *_places(real, piece))

    def _predictions(self, logits: np.ndarray, given: Any, piece: Piece) -> Rows:
        rows = self._own_rows(logits.argmax(axis=-1, keepdims=True), given, piece)
        return rows._replace(values=rows.values[:, 0])

    def _attention(self, given: Any, examples: int) -> dict[str, np.ndarray]:
        watch = AttentionWatch(examples)
        with watch:
            self.probe.model.run(given, self.probe.layers[:1] or [LOGITS])
        return watch.found

    def look(self, batch: Batch, names: Collection[str]) -> dict[str, Rows]:
        layers = [name for name in names if name in self.widths]
        parts: dict[str, list[Rows]] = {name: [] for name in names}
        for piece, given in self._pieces(batch):
            found = self.probe.model.run(given, layers) if layers else {}
            if len(layers) < len(names):
                found |= self._attention(given, len(piece.counts))
            for name in names:
                if name not in found:
                    raise InputError(f"{self.probe.model.name} gives {name} only for some batches.")
                if name in layers:
                    read = self._predictions if name == LOGITS else self._own_rows
                    parts[name].append(read(found[name], given, piece))
                else:
                    real = self._real(found[name][:, 0], given)
                    parts[name].append(
                        Rows(found[name].swapaxes(1, 2)[real], *_places(real, piece))
                    )
        return {name: _joined(rows) for name, rows in parts.items()}

    def _site(self, layer: str) -> Site:
        model = self.probe.model
        if (site := model.site(layer, self.probe.first.content)) is None:
            raise Undefined(f"no module of {model.name} returns {layer}, so it cannot be changed")
        return site

    def patched(self, batch: Batch, layer: str, values: np.ndarray) -> np.ndarray:
        model, site, predictions = self.probe.model, self._site(layer), []
        for piece, given in self._pieces(batch):

            def replace(at: Site, x: torch.Tensor, given: Any = given) -> torch.Tensor:
                nonlocal values
                if at != site:
                    return x
                # Laying out each number's index as its rows are laid out shows where they go.
                index = model.laid_out(layer, np.arange(x.numel()).reshape(x.shape))
                index = pooling.by_position(index)[self._real(index, given)]
                own, values = values[: len(index)], values[len(index) :]
                changed = x.contiguous().clone()
                changed.view(-1)[index.ravel()] = torch.as_tensor(own.ravel()).to(x)
                return changed

            with tapping(model.module, {site[0]}, replace):
                logits = model.run(given, [LOGITS])[LOGITS]
            predictions.append(self._predictions(logits, given, piece).values)
        return np.concatenate(predictions)

    def gradients(
        self, batch: Batch, layers: Collection[str], seed: int
    ) -> dict[str, np.ndarray | Undefined]:
        found: dict[str, np.ndarray | Undefined] = {}
        sites: dict[str, Site] = {}
        for layer in layers:
            try:
                sites[layer] = self._site(layer)
            except Undefined as reason:
                found[layer] = reason
        if not sites:
            return found
        try:
            parts = [self._slopes(sites, *each, seed) for each in self._pieces(batch)]
        except (RuntimeError, Undefined) as error:
            why = f"{self.probe.model.name} gives no gradient ({str(error).strip()[:100]})"
            return found | dict.fromkeys(sites, Undefined(why))
        return found | {name: np.concatenate([part[name] for part in parts]) for name in sites}

    def _slopes(
        self, sites: dict[str, Site], piece: Piece, given: Any, seed: int
    ) -> dict[str, np.ndarray]:
        model = self.probe.model
        nudges: dict[Site, torch.Tensor] = {}

        def nudge(site: Site, x: torch.Tensor) -> torch.Tensor:
            if site not in sites.values():
                return x
            nudges[site] = torch.zeros_like(x, requires_grad=True)
            return x + nudges[site]

        with (
            tapping(model.module, {name for name, _ in sites.values()}, nudge),
            torch.enable_grad(),
        ):
            scores = model.scores(given)
            real = self._real(scores, given)
            scores = scores.reshape(*real.shape, -1)[torch.as_tensor(real)].float()
            if len(scores) and scores.min() >= 0 and (scores.sum(dim=1) - 1).abs().max() < 1e-3:
                raise Undefined("its outputs are probabilities; return the scores before softmax")
            logs = scores.log_softmax(dim=1)
            chances = torch.as_tensor(draws(*_places(real, piece), seed)).to(logs)[:, None]
            totals = logs.detach().exp().cumsum(dim=1)
            drawn = torch.searchsorted(totals, chances * totals[:, -1:])
            total, inputs = logs.gather(1, drawn).sum(), list(nudges.values())
            slopes = torch.autograd.grad(total, inputs, materialize_grads=True)

        found = {}
        for name, site in sites.items():
            slope = model.laid_out(name, hooks.to_array(slopes[list(nudges).index(site)]))
            found[name] = self._rows(name, slope, given, piece)
            if self.pool == "mean":  # to move a mean is to move each position, so their slopes add
                total = found[name] * self._real(slope, given).sum(axis=1, keepdims=True)
                # Those of keys cancel exactly, and what rounding leaves must not pass for F.
                found[name] = total * (np.linalg.norm(total) > 1e-4 * np.linalg.norm(slope))
        return found


def _places(real: np.ndarray, piece: Piece) -> tuple[np.ndarray, np.ndarray]:
    """Each real position's example, and its place in it, whichever side the padding is on."""
    return piece.part.numbers[np.nonzero(real)[0]], (real.cumsum(axis=1) - 1)[real]


def _joined(parts: Iterable[Rows]) -> Rows:
    """Attention is as long as its part's padding, so the shorter are filled out with zeros."""
    values, examples, positions = zip(*parts, strict=True)
    if values[0].ndim == 3:
        longest = max(each.shape[2] for each in values)
        values = tuple(np.pad(x, [(0, 0), (0, 0), (0, longest - x.shape[2])]) for x in values)
    return Rows(*map(np.concatenate, (values, examples, positions)))
