"""The seam between analyses and models. Analyses know a `Subject`, and no TransformerLens."""

import torch

import ticircuits.model  # noqa: F401 (it checks TransformerLens's version, so it comes first)
from ticircuits.circuits.subject.anatomy import Anatomy, Model
from ticircuits.circuits.subject.fast import FastSubject
from ticircuits.circuits.subject.plain import Subject
from ticircuits.circuits.subject.readable import require_readable
from ticircuits.model.precision import agree
from ticircuits.model.shortcuts import ONLY_WHAT_CHANGES, allows
from ticircuits.tasks import Episodes

__all__ = ["Anatomy", "Model", "Subject", "subject_for"]


@torch.no_grad()
def subject_for(model: Model, *episodes: Episodes) -> Subject:
    """The quickest one that is right for this model, as its hooks now are."""
    anatomy = Anatomy(model)
    for each in episodes:
        require_readable(anatomy, each)

    def agrees() -> bool:
        sample = episodes[0][:2].to(anatomy.device)
        [ours] = FastSubject(anatomy).streams_at_answer(sample, [anatomy.final])
        [own] = Subject(anatomy).streams_at_answer(sample, [anatomy.final])
        return agree(ours, own, 1e-3)

    return FastSubject(anatomy) if allows(model, ONLY_WHAT_CHANGES, agrees) else Subject(anatomy)
