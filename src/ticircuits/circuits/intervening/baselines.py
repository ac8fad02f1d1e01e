"""What stands in for the output of an ablated part."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from ticircuits.circuits.nodes import Node, head_numbers
from ticircuits.circuits.subject import Anatomy, Subject, subject_for
from ticircuits.circuits.subject.cache import Cache, Edit, Patch, Site, Values, at_heads, everywhere
from ticircuits.errors import InputError, require_choice
from ticircuits.model.hook_points import Declared, Episodewise
from ticircuits.tasks import Episodes, current_rows
from ticircuits.tasks.fingerprints import scrambled
from ticircuits.tasks.rows import Rows, rows_of

METHODS = ("zero", "mean", "resample")
MAX_DONORS = 1024


def _without_padding(values: Tensor, real: Bool[Tensor, "batch pos"]) -> Tensor:
    """Each episode's real tokens first, and then zeros."""
    if real.all():
        return values
    order = (~real).int().argsort(dim=1, stable=True)
    masked = values * real.reshape(real.shape + (1,) * (values.ndim - 2))
    return masked[torch.arange(len(values), device=values.device)[:, None], order]


class Baseline:
    """The method "zero" is the paper's. "mean" is a part's mean at each position over `reference`,
    which keeps what it writes whatever the input. "resample" is its output on another episode.
    Positions count from an episode's first real token.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        method: str,
        reference: Episodes | None,
        nodes: Iterable[Node],
        seed: int = 0,
    ) -> None:
        require_choice("ablation method", method, METHODS)
        self.method, self.anatomy, self._seed = method, anatomy, seed
        if method == "zero":
            return
        if reference is None:
            raise InputError(f"{method} ablation needs reference episodes to take outputs from.")
        subject, references = subject_for(anatomy.model, reference), reference.balanced()
        self._numbers = torch.cat([each.numbers for each in references]).cpu()
        self._lengths = torch.cat([each.real_tokens.sum(dim=1) for each in references]).cpu()
        self._longest = int(self._lengths.max())
        if len(self._numbers.unique()) < 2:
            raise InputError(f"{method} ablation needs at least two different reference episodes.")
        passes = self._passes(subject, references, set(map(anatomy.site_of, nodes)))
        if method == "mean":
            self._stored = self._means(passes)
            return
        self._prints = torch.cat([each.fingerprints for each in references]).cpu()
        _, firsts = np.unique(scrambled(self._prints), return_index=True)
        donors = torch.tensor(sorted(firsts[:MAX_DONORS]))
        self._stored = self._of_donors(passes, donors)
        self._prints = self._prints[donors]
        self._numbers = self._numbers[donors]
        self._lengths = self._lengths[donors]

    @staticmethod
    @torch.no_grad()
    def _passes(subject: Subject, references: list[Episodes], sites: set[Site]) -> Iterator[Values]:
        for reference in references if sites else ():
            for chunk in subject.chunks(reference):
                values = subject.activations(chunk, sites)
                yield {site: _without_padding(values[site], chunk.real_tokens) for site in sites}

    def _means(self, passes: Iterator[Values]) -> Values:
        """As the activations of one episode."""
        totals = Values()
        for values in passes:
            totals = {site: totals.get(site, 0) + each.sum(dim=0) for site, each in values.items()}
        # No episode may be its own baseline, so the last position that two of them reach serves on.
        is_other = self._numbers != self._numbers[self._lengths.argmax()]
        places = torch.arange(self._longest).clamp(max=self._lengths[is_other].max() - 1)
        counts = (places < self._lengths[:, None]).sum(dim=0)
        return {
            site: (total[places].movedim(0, -1) / counts.to(total)).movedim(-1, 0)[None]
            for site, total in totals.items()
        }

    def _of_donors(self, passes: Iterator[Values], donors: Int[Tensor, " donor"]) -> Values:
        parts: dict[Site, list[Tensor]] = {}
        first = 0
        for values in passes:
            end = first + len(next(iter(values.values())))
            here = donors[(first <= donors) & (donors < end)] - first
            for site, each in values.items():
                parts.setdefault(site, []).append(each[here])
            first = end
        return {site: torch.cat(found) for site, found in parts.items()}

    def _donor_rows(self, rows: Rows, seed: int) -> Int[Tensor, " batch"]:
        """Each episode draws lots with every other, by their numbers. So it gets the same donor in
        any order or batch, and so does its counterfactual. One of its own length comes first, then
        a longer one, and then the longest that there is."""
        lengths = rows.real_tokens.sum(dim=1, keepdim=True)
        fit = 2 * self._lengths.minimum(lengths) + (self._lengths == lengths)
        lots = scrambled(scrambled(rows.numbers + seed)[:, None] ^ self._prints) & (2**40 - 1)
        is_itself = self._numbers == rows.numbers[:, None]
        return (lots + 2**40 * fit).masked_fill(is_itself, -1).argmax(dim=1)

    def _stand_ins(self, rows: Rows, seed: int) -> Callable[[Site], Tensor]:
        places = rows.places
        if places.max() >= self._longest:
            raise InputError(
                f"The reference episodes have at most {self._longest} tokens, and one here "
                f"{places.max() + 1}."
            )
        sources = torch.zeros(1, 1, dtype=torch.long)
        if self.method == "resample":
            sources = self._donor_rows(rows, seed)[:, None]
            places = places.minimum(self._lengths[sources] - 1)
        return lambda site: self._stored[site][sources, places]

    def _patches(
        self, nodes: Iterable[Node], rows: Callable[[], Rows], like: Values, draw: int = 0
    ) -> list[Patch]:
        stand_in = None if self.method == "zero" else self._stand_ins(rows(), self._seed + draw)
        patches = []
        for site, group in self.anatomy.by_site(nodes).items():
            heads = head_numbers(group)
            value = stand_in(site) if stand_in else torch.zeros(())
            value = value.to(like[site]).expand_as(like[site])
            patches.append(at_heads(site, value, heads) if heads else everywhere(site, value))
        return patches

    def patches(self, nodes: Iterable[Node], cache: Cache, draw: int = 0) -> list[Patch]:
        """Those that ablate some nodes in a pass like `cache`. Another `draw` has other donors."""
        return self._patches(nodes, partial(rows_of, cache.episodes), cache.values, draw)

    def edits(self, nodes: list[Node], role: str | None, call: Callable[[], Rows]) -> list[Edit]:
        """Those that ablate some nodes in any pass, at every token or at those of one role."""

        def ablated(site: Site, some: list[Node], values: Tensor) -> Tensor:
            rows = partial(current_rows, values, call)
            [patch] = self._patches(some, rows, {site: values})
            if role is None:
                return patch(values)
            where = rows().role(role)[:, rows().positions]
            return Patch(site, patch(values), where.to(values.device))(values)

        # Any other role belongs to one query, and so cannot be in a context that many share.
        kind = Declared if role in (None, "query") else Episodewise
        groups = self.anatomy.by_site(nodes).items()
        return [(site, kind(partial(ablated, site, some))) for site, some in groups]
