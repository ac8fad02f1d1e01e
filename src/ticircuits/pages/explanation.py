"""Everything that a report says about one run: its measures, its circuit and its patching maps."""

import warnings
from dataclasses import dataclass
from typing import Any

import pandas as pd
from rich.markup import escape

from ticircuits import circuits
from ticircuits.config import Config
from ticircuits.config.claims import HOLDS
from ticircuits.folder import Identity
from ticircuits.model import has_hooks
from ticircuits.pages.circuit_section import circuit_of
from ticircuits.pages.explorer import explorer
from ticircuits.pages.parts import optional
from ticircuits.pages.switches import Switchboard
from ticircuits.run import Run
from ticircuits.runtime import counting
from ticircuits.study.measures import Measures, measure_run, without_huge
from ticircuits.study.verdicts import COLUMNS, accuracies, departure, has_learned, inference, judge
from ticircuits.tasks import TaskEpisodes

_EPISODES, _PATCHED_EPISODES = 120, 48


@dataclass(frozen=True, eq=False)
class Explanation:
    """Tables only, so it can come back from a worker process."""

    name: str
    config: Config
    departure: str | None  # how it differs from the paper's kind of model, if it does
    items: str
    item_names: dict[str, str]
    history: pd.DataFrame
    head_history: pd.DataFrame
    measures: Measures
    pairs: str  # the group whose answers the circuit and the maps explain
    circuit: circuits.Circuit | None
    maps: dict[str, pd.DataFrame]
    attention: pd.DataFrame  # of the best previous-token head
    explorer: dict[str, Any] | None
    switches: dict[str, Any] | None
    left_out: dict[str, str]

    @property
    def learned(self) -> bool:
        return has_learned(self.measures.final_loss)

    def verdicts(self) -> pd.DataFrame:
        if self.departure:
            return pd.DataFrame(columns=COLUMNS)
        return judge(self.config, self.measures.table(), self.learned)


def _pairs_to_explain(measures: Measures) -> str:
    """Inference where the model shows any, and otherwise what it was shown."""
    groups = accuracies(measures.table())
    return "inner" if inference(groups) == HOLDS else next(iter(groups.index), "adjacent")


def _explorer(run: Run, measures: Measures, pairs: str, clean: TaskEpisodes) -> dict[str, Any]:
    changes = circuits.ablate_each(run.model, clean, metric=circuits.margin).change
    why = f"switching it off costs the most margin on {pairs.replace('_', ' ')} pairs"
    first = changes.reindex(measures.scores.index).idxmin()
    return explorer(run, measures.evaluation, measures.scores, first, why)


def _maps(run: Run, pairs: str, clean: TaskEpisodes) -> dict[str, pd.DataFrame]:
    if pairs == "inner" and run.source == "context":
        links = [run.task.name(link) for link in run.task.shown]
        change, corrupt = "all labels flipped", circuits.flip_links(clean, *links)
        clean = clean.by_link() if len(links) <= 12 else clean
    elif "matching_label" in clean.roles and clean.roles["matching_label"].any(dim=1).all():
        change, corrupt = "labels of the queried pair flipped", circuits.flip_links(clean)
    else:
        change, corrupt = "query reversed", circuits.reverse_query(clean)
    with warnings.catch_warnings(action="ignore", category=circuits.NoGapWarning):
        return {
            f"{what}, {change}": circuits.patch(run.model, clean, corrupt, site)
            for what, site in (("Head outputs", "z"), ("Values", "v"))
        }


def explain(run: Run) -> Explanation:
    circuit = explored = switched = None
    maps, left_out = {}, dict[str, str]()
    if run.config.rules.copies and run.model.cfg.n_layers == 1:
        left_out["How it copies"] = "Copying by induction takes two layers, and it has one."
    with counting(f"Explaining {escape(run.name)}", 4) as advance:
        board = Switchboard(run)
        measures = measure_run(run, board)
        advance(1)
        pairs = _pairs_to_explain(measures)
        asking: dict[str, Any] = {"hold_out_query": False} if pairs == "adjacent" else {}
        drawn = (run.episodes(_EPISODES, pairs, seed=seed, **asking) for seed in (1, 2))
        clean, fresh = (
            without_huge(run, episodes, measures.evaluation.limit) for episodes in drawn
        )
        with optional("The circuit", left_out):
            circuit = circuit_of(run, clean, fresh, measures.scores)
        advance(1)
        with optional("Patching", left_out):
            maps = _maps(run, pairs, clean[:_PATCHED_EPISODES])
        advance(1)
        with optional("The explorer", left_out):
            explored = _explorer(run, measures, pairs, clean)
        with optional("Switching heads off", left_out):
            switched = board.switches(measures.evaluation)
    identity = run.identity or Identity(run.config, run.items.digest)
    return Explanation(
        name=run.name,
        config=run.config,
        departure=departure(identity, run.is_edited, has_hooks(run.model)),
        items=run.items.description,
        item_names=run.item_names if run.experience.in_weights else {},
        history=run.history,
        head_history=run.head_history,
        measures=measures,
        pairs=pairs,
        circuit=circuit,
        maps=maps,
        attention=circuits.attention(run.model, fresh, [measures.scores.previous_token.idxmax()]),
        explorer=explored,
        switches=switched,
        left_out=left_out,
    )
