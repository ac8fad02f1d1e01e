"""What stands in for the output of an ablated part."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from ticircuits.circuits.nodes import Head, Node
from ticircuits.circuits.subject import Cache, Edit, Site, Subject
from ticircuits.errors import InputError, require_choice
from ticircuits.runtime import generator
from ticircuits.tasks import Episodes, current_rows, describing

METHODS = ("zero", "mean", "resample")
MAX_DONORS = 1024
_DRAWS = 2**16


class Baseline:
    """ "zero" is the paper's method. "mean" is a part's mean at each position over `reference`,
    which keeps what it writes whatever the input. "resample" is its output on another episode.
    """

    def __init__(
        self,
        subject: Subject,
        method: str,
        reference: Episodes | None,
        nodes: Iterable[Node],
        seed: int = 0,
    ) -> None:
        require_choice("ablation method", method, METHODS)
        self._subject, self._stored = subject, dict[Site, Tensor]()
        self._donors: Tensor | None = None
        sites = list(dict.fromkeys(map(subject.site_of, nodes)))
        if method == "zero":
            return
        if reference is None:
            raise InputError(f"{method} ablation needs reference episodes to take outputs from.")
        subject.check(reference)
        if method == "resample":
            if not reference.real_tokens.all():
                raise InputError(
                    "Resample ablation would put a donor's padding in place of real tokens. Use "
                    "episodes of one length without padding, or method='mean'."
                )
            reference, random = reference[:MAX_DONORS], generator(seed, "donors")
            self._donors = torch.randint(len(reference), (_DRAWS,), generator=random)
        if sites:
            self._stored = self._collect(reference, sites)

    @torch.no_grad()
    def _collect(self, reference: Episodes, sites: list[Site]) -> dict[Site, Tensor]:
        parts: dict[Site, list[Tensor]] = {site: [] for site in sites}
        counts = reference.real_tokens.sum(dim=0).clamp(min=1).to(self._subject.device)
        for chunk in self._subject.chunks(reference):
            cache = self._subject.run(chunk, keep=sites, finish=False)
            for site, found in parts.items():
                if self._donors is not None:
                    found.append(cache[site])
                    continue
                shares = (chunk.real_tokens / counts).to(cache[site])
                found[:] = [sum(found) + torch.einsum("bp,bp...->p...", shares, cache[site])[None]]
        return {site: torch.cat(found) for site, found in parts.items()}

    def stand_in(self, site: Site, like: Tensor) -> Tensor:
        """For the pass that is now running. An episode's number picks its donor, so that its
        counterfactual gets the same one, and batching changes nothing."""
        if not self._stored:
            return torch.zeros_like(like)
        stored = self._stored[site] = self._stored[site].to(like)
        rows = current_rows(like)
        if stored.shape[1] != rows.n_tokens:
            raise InputError(
                f"The reference episodes have {stored.shape[1]} tokens, and these {rows.n_tokens}."
            )
        if self._donors is None:
            return stored[:, rows.positions].expand_as(like)
        return stored[self._donors[rows.numbers.cpu() % _DRAWS, None], rows.positions]

    def stand_in_for(self, site: Site, cache: Cache) -> Tensor:
        with describing(cache.episodes):
            return self.stand_in(site, cache[site])

    def edits(self, nodes: Iterable[Node], role: str | None = None) -> list[Edit]:
        """Those that ablate some nodes, at every token or at those of one role."""
        by_site: dict[Site, list[Node]] = {}
        for node in nodes:
            by_site.setdefault(self._subject.site_of(node), []).append(node)
        return [(site, partial(self._replace, site, some, role)) for site, some in by_site.items()]

    def _replace(self, site: Site, nodes: list[Node], role: str | None, values: Tensor) -> Tensor:
        replaced = self.stand_in(site, values)
        if heads := [node.head for node in nodes if isinstance(node, Head)]:
            stand_in, replaced = replaced, values.clone()
            replaced[:, :, heads] = stand_in[:, :, heads]
        if role is None:
            return replaced.contiguous()
        where = current_rows(values).role(role).to(values.device)
        return torch.where(where.reshape(where.shape + (1,) * (values.ndim - 2)), replaced, values)

    def everything_ablated(self, episodes: Episodes) -> Cache:
        """A pass in which every node writes its stand-in, to use as a corrupt run."""
        subject = self._subject
        return subject.run(episodes, self.edits(subject.graph.senders), subject.stream_sites)
