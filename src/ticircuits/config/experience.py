"""What training has asked of a model. A test means little unless it is read against this."""

from collections.abc import Iterable

from ticircuits.config.sections import Section, TaskSettings
from ticircuits.config.settings import Config
from ticircuits.config.task import Pair, Task
from ticircuits.errors import InputError


class Experience(Section):
    """It accumulates through fine-tuning, and is stored with the run."""

    lengths: tuple[int, ...]  # of the contexts, in examples
    filler: TaskSettings  # the task that a context shows when it is irrelevant to the query
    in_weights: tuple[Pair, ...] = ()  # pairs of the fixed items that were asked
    distances: tuple[int, ...] = ()  # at which pairs of ever new items were asked

    @classmethod
    def of(cls, config: Config, before: "Experience | None" = None) -> "Experience":
        """After training with `config`, by a model that had the experience `before`."""
        task, trains_on = config.task.build(), config.rules.trains_on
        earlier = before or cls(lengths=(), filler=config.task)
        ignores_context = config.rules.source == "weights"
        filler = earlier.filler if ignores_context else config.task
        contexts = [filler] if ignores_context else config.training_tasks
        in_weights = config.trained_pairs if "weights" in trains_on else ()
        in_context = config.trained_pairs if "context" in trains_on else ()
        return cls(
            lengths=_union(earlier.lengths, (context.n_examples for context in contexts)),
            filler=filler,
            in_weights=_union(earlier.in_weights, in_weights),
            distances=_union(earlier.distances, map(task.signed_distance, in_context)),
        )

    def trained(self, task: Task, source: str) -> tuple[str, ...]:
        """For each pair, whether training asked it: "yes", "on other items" or "no"."""

        def state(pair: Pair) -> str:
            if pair in task.learned or pair[::-1] in task.learned:
                return "yes"
            asked = abs(task.signed_distance(pair)) in self.distances
            return "on other items" if asked and source != "weights" else "no"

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
