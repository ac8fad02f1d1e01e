"""The parts of a report page, and the page that they make."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from ticircuits.behaviour.evaluation import Evaluation
from ticircuits.errors import InputError
from ticircuits.study.verdicts import with_interval
from ticircuits.trials.macaques import CREDIT, macaques
from ticircuits.viz.behaviour import profile_plot
from ticircuits.viz.pages import render
from ticircuits.viz.style import TEMPLATE, group_colours

# Entries of the glossary in parts.html.
TERMS = (
    *("Episode", "Adjacent pair", "Terminal item", "Inner pair", "Distance", "Margin"),
    *("Distance effect", "Terminal item effect", "Memorisation effect"),
    *("Head", "Previous-token head", "Induction head", "Mirror head"),
)
RUN_TERMS = (*TERMS, "Essential head", "PC1 and PC2", "Reference model", "Verdict")
_GROUP_TERMS = {
    "shown": "Shown pair",
    "link": "Link",
    "exception": "Exception",
    "between_inner": "Between",
    "between_terminal": "Between",
    "undetermined": "Undetermined pair",
}


def group_terms(groups: Collection[str]) -> list[str]:
    """The entries for those groups of pairs that only some tasks have."""
    return list(dict.fromkeys(term for group, term in _GROUP_TERMS.items() if group in groups))


@dataclass(frozen=True)
class Figure:
    title: str
    plots: Mapping[str, go.Figure]
    caption: str
    verdicts: pd.DataFrame | None = None
    lead: str = ""  # stands above the plots, with `lines` as a list
    lines: Sequence[str] = ()
    tables: Sequence[pd.DataFrame] = ()


@dataclass(frozen=True)
class Section:
    """One model's tab."""

    name: str
    title: str
    headline: str
    sentence: str
    about: str
    is_plain: bool  # of the paper's kind, and so on the paper's task
    evaluation: Evaluation
    tables: list[pd.DataFrame]
    figures: list[Figure]
    explorer: dict[str, Any] | None
    left_out: Mapping[str, str]  # the reason, by the name of the part
    switches: dict[str, Any] | None = None
    item_names: Mapping[str, str] = field(default_factory=dict)
    settings: pd.DataFrame | None = None
    prompt: str = ""

    @property
    def pairs(self) -> pd.DataFrame:
        return as_text(self.evaluation.by_pair(), "accuracy", "margin", "output")


@contextmanager
def optional(part: str, left_out: dict[str, str]) -> Iterator[None]:
    """An analysis that refuses this model costs the report one part, and leaves its reason."""
    try:
        yield
    except InputError as refusal:
        left_out[part] = str(refusal)


def as_text(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Each column with its interval, and the index as the first column."""
    merged = {
        name: [
            with_interval(*row) for row in table[[name, f"{name}_low", f"{name}_high"]].to_numpy()
        ]
        for name in columns
    }
    return pd.DataFrame(merged, table.index).join(table.filter(["trained"])).reset_index()


def behaviour_tables(evaluation: Evaluation) -> list[pd.DataFrame]:
    effects = evaluation.effects().set_axis(["margin", "margin_low", "margin_high"], axis=1)
    tables = [as_text(evaluation.by_group(), "accuracy", "margin"), as_text(effects, "margin")]
    return [table for table in tables if len(table)]


def report_page(
    sections: Sequence[Section], terms: Sequence[str], left_out: Mapping[str, str] | None = None
) -> str:
    profiles = [
        profile_plot(
            section.evaluation.by_pair(ordered=False),
            macaques() if section.is_plain else None,
        )
        for section in sections
    ]
    present = {group for section in sections for group in section.evaluation.groups}
    return render(
        "report.html",
        sections=sections,
        profiles=profiles,
        terms=[*terms, *group_terms(present)],
        plot_style=TEMPLATE.to_plotly_json(),
        colours={group: colour for group, colour in group_colours().items() if group in present},
        macaques=CREDIT if any(section.is_plain for section in sections) else "",
        left_out=left_out or {},
    )
