"""The seam between analyses and models. Analyses know a `Subject`, and no TransformerLens."""

import torch

from ticircuits.circuits.subject.anatomy import Anatomy, Model
from ticircuits.circuits.subject.cache import (
    EMBEDDING,
    HEAD_SITES,
    MLP_SITES,
    RESID_SITES,
    Cache,
    Edit,
    Outputs,
    Site,
    position_first,
)
from ticircuits.circuits.subject.fast import FastSubject
from ticircuits.circuits.subject.plain import PlainSubject
from ticircuits.errors import InputError
from ticircuits.model.precision import agree
from ticircuits.tasks import Episodes

Subject = PlainSubject


def plain_subject(model: Model, *episodes: Episodes) -> Subject:
    """For an analysis that only watches the model run."""
    subject = PlainSubject(model)
    for each in episodes:
        if not isinstance(each, Episodes):
            raise InputError(f"Expected Episodes, not {type(each).__name__}.")
        subject.check(each)
    return subject


def _sample(episodes: Episodes, subject: Subject) -> Episodes:
    # A formula may miss padding on the shortest episode, and a sliding window on the longest.
    by_length = episodes.real_tokens.sum(dim=1).argsort(stable=True)
    rows = by_length[[0, len(episodes) // 2, -1]]
    return episodes[rows].to(subject.device)


@torch.no_grad()
def fastest_subject(model: Model, *episodes: Episodes) -> Subject:
    """The fast subject, if that gives the model's own numbers."""
    plain = plain_subject(model, *episodes)
    if not plain.has_hooks and (fast := FastSubject(model)).reproduces(_sample(episodes[0], plain)):
        return fast
    return plain


@torch.no_grad()
def subject_for(model: Model, *episodes: Episodes) -> Subject:
    """For an analysis that changes the model, and so compares passes."""
    subject = fastest_subject(model, *episodes)
    if not isinstance(subject, FastSubject):
        sample = _sample(episodes[0], subject)
        if not agree(subject.run(sample).outputs, subject.run(sample).outputs):
            raise InputError(
                "This model answers the same episodes differently each time, which would pass for "
                "an effect. Remove its random hook or dropout."
            )
    return subject


__all__ = [
    "EMBEDDING",
    "HEAD_SITES",
    "MLP_SITES",
    "RESID_SITES",
    "Anatomy",
    "Cache",
    "Edit",
    "Model",
    "Outputs",
    "Site",
    "Subject",
    "fastest_subject",
    "plain_subject",
    "position_first",
    "subject_for",
]
