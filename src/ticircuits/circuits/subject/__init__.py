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
_CHECKED_EPISODES = 3


def plain_subject(model: Model, *episodes: Episodes) -> Subject:
    """For an analysis that only watches the model run."""
    subject = PlainSubject(model)
    for each in episodes:
        if not isinstance(each, Episodes):
            raise InputError(f"Expected Episodes, not {type(each).__name__}.")
        subject.check(each)
    return subject


@torch.no_grad()
def subject_for(model: Model, *episodes: Episodes) -> Subject:
    """For an analysis that changes it: the fast subject, if that gives the model's own numbers."""
    plain = plain_subject(model, *episodes)
    # The shortest episode is among them, since padding is what a formula is likeliest to miss.
    rows = episodes[0].real_tokens.sum(dim=1).argsort(stable=True)[:_CHECKED_EPISODES]
    sample = episodes[0][rows].to(plain.device)
    if not plain.has_hooks and (fast := FastSubject(model)).reproduces(sample):
        return fast
    if not agree(plain.run(sample).outputs, plain.run(sample).outputs):
        raise InputError(
            "This model answers the same episodes differently each time, which would pass for an "
            "effect. Remove its random hook or dropout."
        )
    return plain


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
    "plain_subject",
    "position_first",
    "subject_for",
]
