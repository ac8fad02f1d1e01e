"""What training has asked of a model. A test means little unless it is read against this."""

from collections.abc import Iterable, Mapping

from ticircuits.config.sections import Section, TaskSettings
from ticircuits.config.settings import Config
from ticircuits.config.task import Pair, Task
from ticircuits.errors import InputError


class Experience(Section):
    """It accumulates through fine-tuning, and is stored with the run."""

    lengths: tuple[int, ...]  # of the contexts, in examples
    filler: TaskSettings  # the task that a context shows when it is irrelevant to the query
    in_weights: tuple[Pair, ...] = ()  # (winner, loser) pairs of the fixed items that were asked
    distances: tuple[int, ...] = ()  # at which pairs of ever new items were asked
    # The step of this run at which each pair or distance that was new to the model first came.
    first_asked: tuple[tuple[Pair | int, int], ...] = ()
    step: int | None = None  # of a checkpoint, which has not been asked what came later
    is_complete: bool = True  # a user's sampler may have asked more than could be seen

    @classmethod
    def at_start(cls, config: Config, past: "Experience | None" = None) -> "Experience":
        """Of a model that has had the experience `past`, and is about to train with `config`."""
        if past is None:
            return cls(lengths=(), filler=config.task)
        return cls(
            lengths=past.lengths,
            filler=past.filler if config.rules.source == "weights" else config.task,
            in_weights=past._so_far(past.in_weights),
            distances=past._so_far(past.distances),
            is_complete=past.is_complete,
        )

    @classmethod
    def of(cls, config: Config, past: "Experience | None" = None) -> "Experience":
        """What the settings mean training to ask. It stands in until training has asked."""
        start = cls.at_start(config, past)
        contexts = [start.filler] if config.rules.source == "weights" else config.training_tasks
        in_weights = config.trained_pairs if "weights" in config.trains_on else ()
        return start.after(
            [context.n_examples for context in contexts],
            dict.fromkeys(in_weights, 0),
            dict.fromkeys(config.trained_distances(config.task), 0),
        )

    def after(
        self, lengths: Iterable[int], pairs: Mapping[Pair, int], distances: Mapping[int, int]
    ) -> "Experience":
        """`pairs` and `distances` give the step at which each was first asked."""
        # After reversal learning, the later order is the one that counts.
        later = Task(1 + max(map(max, [*pairs, *self.in_weights]), default=0), tuple(pairs))
        earlier = [pair[::-1] if later.answer(pair) < 0 else pair for pair in self.in_weights]
        known = {*earlier, *self.distances}
        firsts: list[tuple[Pair | int, int]] = [*pairs.items(), *distances.items()]
        return Experience(
            lengths=_union(self.lengths, lengths),
            filler=self.filler,
            in_weights=_union(earlier, pairs),
            distances=_union(self.distances, distances),
            first_asked=tuple((asked, step) for asked, step in firsts if asked not in known),
            is_complete=self.is_complete,
        )

    def _so_far(self, asked: tuple) -> tuple:
        if self.step is None:
            return asked
        to_come = {each for each, first in self.first_asked if first >= self.step}
        return tuple(each for each in asked if each not in to_come)

    def trained(self, task: Task, source: str) -> tuple[str, ...]:
        """For each pair, whether training asked it: "yes", "on other items", "no" or "unknown"."""
        pairs = () if source == "context" else self._so_far(self.in_weights)
        distances = () if source == "weights" else self._so_far(self.distances)

        def state(pair: Pair) -> str:
            if pair in pairs or pair[::-1] in pairs:
                return "yes"
            if abs(task.signed_distance(pair)) in distances:
                return "on other items"
            return "no" if self.is_complete else "unknown"

        return tuple(map(state, task.pairs))

    def require_length(self, n_examples: int) -> None:
        """At any other length the query sits where none ever did, and a test measures only that."""
        if n_examples not in self.lengths:
            raise InputError(
                f"This task's context has {n_examples} examples, and the model was trained only on "
                f"{', '.join(map(str, self.lengths))}. Train on this task, or on more lengths with "
                "train_sizes, such as train_sizes='4-10'. To study an untrained length itself, "
                "pass extrapolate=True."
            )


def _union(first: Iterable, second: Iterable) -> tuple:
    return tuple(sorted({*first, *second}))
