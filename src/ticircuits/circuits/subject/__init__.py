"""The seam between analyses and models. Analyses know a `Subject`, and no TransformerLens."""

import torch

import ticircuits.model  # noqa: F401 (it checks TransformerLens's version, so it comes first)
from ticircuits.circuits.subject.anatomy import Anatomy, Model
from ticircuits.circuits.subject.cache import (
    EMBEDDING,
    HEAD_SITES,
    Cache,
    Edit,
    Outputs,
    Patch,
    Site,
    position_first,
)
from ticircuits.circuits.subject.fast import FastSubject
from ticircuits.circuits.subject.plain import Subject
from ticircuits.circuits.subject.readable import require_readable
from ticircuits.errors import InputError
from ticircuits.model.precision import agree
from ticircuits.model.shortcuts import ONLY_WHAT_CHANGES, allows
from ticircuits.tasks import Episodes


@torch.no_grad()
def subject_for(model: Model, *episodes: Episodes) -> Subject:
    """For an analysis that watches the model."""
    anatomy = Anatomy(model)
    for each in episodes:
        require_readable(anatomy, each)
    plain = Subject(anatomy)

    def agrees() -> bool:
        sample, last = episodes[0][:2].to(anatomy.device), [("resid_post", anatomy.last)]
        ours, own = (each.streams_at_answer(sample, last) for each in (FastSubject(anatomy), plain))
        return agree(ours[0], own[0], 1e-3)

    if allows(model, ONLY_WHAT_CHANGES, agrees):
        return FastSubject(anatomy)
    return plain


@torch.no_grad()
def steady_subject(model: Model, *episodes: Episodes) -> Subject:
    """For an analysis that changes the model, and so compares passes."""
    subject = subject_for(model, *episodes)
    if not isinstance(subject, FastSubject):
        sample = episodes[0][:3].to(subject.anatomy.device)
        if not agree(subject.run(sample).outputs, subject.run(sample).outputs):
            raise InputError(
                "This model answers the same episodes differently each time, which would pass for "
                "an effect. Remove its random hook or dropout."
            )
    return subject


__all__ = [
    "EMBEDDING",
    "HEAD_SITES",
    "Anatomy",
    "Cache",
    "Edit",
    "Model",
    "Outputs",
    "Patch",
    "Site",
    "Subject",
    "position_first",
    "require_readable",
    "steady_subject",
    "subject_for",
]
