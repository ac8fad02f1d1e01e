"""Clean episodes, and what they are set against: corrupt ones, or an ablation."""

from collections.abc import Iterator, Sequence

from ticircuits.circuits.intervening.baselines import Baseline
from ticircuits.circuits.subject import Model, subject_for
from ticircuits.circuits.subject.cache import Cache, Values, everywhere
from ticircuits.tasks import Episodes


class Contrast:
    """An ablation takes its means or donors from `clean`."""

    def __init__(self, model: Model, clean: Episodes, corrupt: Episodes | str) -> None:
        self.clean = clean
        self.other: Episodes | Baseline
        if isinstance(corrupt, str):
            self.subject = subject_for(model, clean)
            self.other = Baseline(self.subject.anatomy, corrupt, clean, self.subject.graph.senders)
        else:
            self.subject = subject_for(model, clean, corrupt)
            self.other = corrupt
            clean.require_aligned(corrupt)

    def require_same_roles(self, names: Sequence[str]) -> None:
        if isinstance(self.other, Episodes):
            self.clean.require_same_roles(self.other, names)

    def ablated(self, like: Cache, baseline: Baseline, draw: int = 0) -> Values:
        """The stream, if every node wrote its stand-in."""
        patches = baseline.patches(self.subject.graph.senders, like, draw)
        return self.subject.anatomy.summed({patch.site: patch.value for patch in patches})

    def _ablated_pass(self, clean: Cache, baseline: Baseline) -> Cache:
        values, final = self.ablated(clean, baseline), self.subject.anatomy.final
        outputs = self.subject.outputs_with(clean, everywhere(final, values[final]))
        return Cache(clean.episodes, outputs, values)

    def passes(
        self, names: Sequence[str] = (), size: int | None = None
    ) -> Iterator[tuple[Cache, Cache]]:
        """The clean and the corrupt pass of each chunk, with those sites kept."""
        subject, other = self.subject, self.other
        cleans = (subject.prepare(chunk, names) for chunk in subject.chunks(self.clean, size))
        if isinstance(other, Baseline):
            return ((clean, self._ablated_pass(clean, other)) for clean in cleans)
        pairs = zip(cleans, subject.chunks(other, size), strict=True)
        return ((clean, subject.prepare(chunk, names, like=clean)) for clean, chunk in pairs)

    def edge_passes(self, analysis: str, size: int | None = None) -> Iterator[tuple[Cache, Cache]]:
        """As `passes`, of a model that has edges."""
        self.subject.anatomy.require_edges(analysis)
        for runs in self.passes(size=size):
            for each in runs:
                self.subject.anatomy.require_additive(each, analysis)
            yield runs

    def start(self, clean: Cache, corrupt: Cache) -> int:
        """The first token at which any edge may carry something else in the two passes."""
        if isinstance(self.other, Baseline):
            return 0
        return self.subject.first_change(clean.episodes, corrupt.episodes)
