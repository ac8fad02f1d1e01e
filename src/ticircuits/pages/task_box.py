"""The task, as the top of a page draws and explains it."""

import random
from dataclasses import dataclass
from itertools import product

from ticircuits.config import Task, TaskSettings

ANY_TASK = "What does a model learn from being shown which of two items wins?"
_MOST_EXAMPLES = 24


@dataclass(frozen=True)
class TaskBox:
    question: str
    chains: list[str]  # each is items from the top down, such as "ABC"
    ends: list[str]
    shown: str
    examples: list[tuple[str, int]]  # a pair and its label
    is_whole: bool  # whether those are all the examples
    test: str


def _question(task: Task) -> str:
    for (high, middle), (same, low) in product(task.shown, repeat=2):
        if middle == same and task.is_inferred((high, low)) and task.answer((high, low)) > 0:
            a, b, c = (task.name([item]) for item in (high, middle, low))
            shown = f"{a} beats {b} and {b} beats {c}"
            return f"Shown that {shown}, does a model infer that {a} beats {c}?"
    return ANY_TASK


def _chains(task: Task) -> list[str]:
    chains: list[str] = []
    for link in map(task.name, task.links):
        if chains and chains[-1][-1] == link[0]:
            chains[-1] += link[1]
        else:
            chains.append(link)
    return chains


def _shown(task: Task, settings: TaskSettings) -> str:
    parts = ["Only neighbours are ever shown together."]
    if task.max_distance > 1:
        parts = [f"Items up to {task.max_distance} steps apart are shown together."]
    if not settings.both_orders:
        parts.append("Each pair is shown in one order.")
    if settings.hold_out_query:
        parts.append("A context leaves out the pair that is asked.")
    if settings.label_noise:
        parts.append(f"A label is wrong {settings.label_noise:.0%} of the time.")
    return " ".join(parts)


def _test(task: Task) -> str:
    parts = ["The label is +1 if the first item wins."]
    winners = {winner for winner, _ in task.links}
    ends = [
        f"{task.name([item])} always {'wins' if item in winners else 'loses'}"
        for item in sorted(task.terminal_items)
    ]
    if ends:
        parts.append(f"{' and '.join(ends)}.")
    inner = [task.name(pair) for pair in task.pairs if task.group(pair) == "inner"]
    if not inner:
        return " ".join([*parts, "This task has no inner pairs."])
    why = "are never shown, and hold no end item" if ends else "are never shown"
    return " ".join([*parts, f"Inner pairs, such as {inner[0]}, {why}, so they need inference."])


def task_box(task: Task, settings: TaskSettings) -> TaskBox:
    """`task` is the one that was evaluated, which also knows what the model learned."""
    pairs = [*task.shown, *(pair[::-1] for pair in task.shown)]
    if not settings.both_orders:
        pairs = [pair[::-1] if n % 2 else pair for n, pair in enumerate(task.shown)]
    random.Random(0).shuffle(pairs)
    return TaskBox(
        question=_question(task),
        chains=_chains(task),
        ends=list(task.name(sorted(task.terminal_items))),
        shown=_shown(task, settings),
        examples=[(task.name(pair), task.answer(pair)) for pair in pairs[:_MOST_EXAMPLES]],
        is_whole=len(pairs) <= _MOST_EXAMPLES,
        test=_test(task),
    )
