"""What stands in for the output of an ablated part."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from ticircuits.circuits.nodes import Head, Node
from ticircuits.circuits.subject import Cache, Edit, Patch, Site, Subject, subject_for
from ticircuits.circuits.subject.anatomy import Anatomy
from ticircuits.circuits.subject.cache import at_heads, everywhere
from ticircuits.errors import InputError, require_choice
from ticircuits.model.hook_points import Declared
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
    """ "zero" is the paper's method. "mean" is a part's mean at each position over `reference`,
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
        self.method, self._anatomy, self._seed = method, anatomy, seed
        if method == "zero":
            return
        if reference is None:
            raise InputError(f"{method} ablation needs reference episodes to take outputs from.")
        subject, reference = subject_for(anatomy.model, reference), reference.balanced()
        if method == "resample":
            reference = reference[scrambled(reference.fingerprints).argsort()[:MAX_DONORS]]
            self._donors = reference.fingerprints.cpu(), reference.numbers.cpu()
        self._lengths = reference.real_tokens.sum(dim=1).cpu()
        sites = list(dict.fromkeys(map(anatomy.site_of, nodes)))
        self._stored = self._collect(subject, reference, sites) if sites else {}

    @torch.no_grad()
    def _collect(self, subject: Subject, reference: Episodes, sites: list[Site]) -> dict:
        parts: dict[Site, list[Tensor]] = {site: [] for site in sites}
        counts = (torch.arange(reference.tokens.shape[1]) < self._lengths[:, None]).sum(dim=0)
        for chunk in subject.chunks(reference):
            cache = subject.run(chunk, keep=sites, finish=False)
            for site, found in parts.items():
                values = _without_padding(cache[site], chunk.real_tokens)
                if self.method == "resample":
                    found.append(values)
                else:
                    shares = 1 / counts.clamp(min=1).to(values)
                    found[:] = [sum(found) + torch.einsum("p,bp...->p...", shares, values)[None]]
        return {site: torch.cat(found) for site, found in parts.items()}

    def _donor_rows(self, rows: Rows, seed: int) -> Int[Tensor, " batch"]:
        """Each episode draws lots with every other, by their numbers. So it gets the same donor in
        any order or batch, and so does its counterfactual. One of its own length comes first."""
        (donors, numbers), lengths = self._donors, rows.real_tokens.sum(dim=1, keepdim=True)
        lots = scrambled(scrambled(rows.numbers + seed)[:, None] ^ donors) & (2**40 - 1)
        lots = lots + 2**40 * (self._lengths == lengths)
        can_give = (self._lengths >= lengths) & (numbers != rows.numbers[:, None])
        if not can_give.any(dim=1).all():
            raise InputError(
                "Resample ablation needs, for each episode, another reference episode that is at "
                "least as long. Add one, or use method='mean'."
            )
        return lots.masked_fill(~can_give, -1).argmax(dim=1)

    def _stand_ins(self, rows: Rows, seed: int) -> Callable[[Site], Tensor]:
        lengths = rows.real_tokens.sum(dim=1)
        shortest, longest = int(self._lengths.min()), int(self._lengths.max())
        if lengths.min() < shortest or lengths.max() > longest:
            theirs = str(shortest) if shortest == longest else f"{shortest} to {longest}"
            ours = int(lengths.max() if lengths.max() > longest else lengths.min())
            raise InputError(f"The reference episodes have {theirs} tokens, and one here {ours}.")
        if self.method == "resample":
            sources = self._donor_rows(rows, seed)[:, None]
        else:
            sources = torch.zeros(1, 1, dtype=torch.long)
        places = rows.places
        return lambda site: self._stored[site][sources, places]

    def _patches(
        self, nodes: Iterable[Node], rows: Rows, like: Callable[[Site], Tensor], draw: int = 0
    ) -> list[Patch]:
        by_site: dict[Site, list[int]] = {}
        for node in nodes:
            heads = by_site.setdefault(self._anatomy.site_of(node), [])
            heads += [node.head] if isinstance(node, Head) else []
        stand_in = None if self.method == "zero" else self._stand_ins(rows, self._seed + draw)
        patches = []
        for site, heads in by_site.items():
            value = stand_in(site) if stand_in else torch.zeros(())
            value = value.to(like(site)).expand_as(like(site))
            patches.append(at_heads(site, value, heads) if heads else everywhere(site, value))
        return patches

    def patches(self, nodes: Iterable[Node], cache: Cache, draw: int = 0) -> list[Patch]:
        """Those that ablate some nodes in a pass like `cache`. Another `draw` has other donors."""
        return self._patches(nodes, rows_of(cache.episodes), cache.__getitem__, draw)

    def edits(self, nodes: list[Node], role: str | None, call: Callable[[], Rows]) -> list[Edit]:
        """Those that ablate some nodes in any pass, at every token or at those of one role."""

        def ablated(some: list[Node], values: Tensor) -> Tensor:
            rows = current_rows(values, call)
            [patch] = self._patches(some, rows, lambda _: values)
            if role is None:
                return patch(values)
            return Patch(patch.site, patch(values), rows.having(role).to(values.device))(values)

        edits: list[Edit] = []
        for site in dict.fromkeys(map(self._anatomy.site_of, nodes)):
            edit = partial(ablated, [node for node in nodes if self._anatomy.site_of(node) == site])
            # Any other role belongs to one query, and so cannot be in a context that many share.
            edits.append((site, Declared(edit) if role in (None, "query") else edit))
        return edits
