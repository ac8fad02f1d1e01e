"""Writing a circuit down, and running it."""

import pandas as pd
import torch

from ticircuits.boundary import checked
from ticircuits.circuits.edges.circuit import GIVEN, Circuit, Corrupter, Written, read_links
from ticircuits.circuits.edges.evidence import by_episode
from ticircuits.circuits.edges.masks import mask_of_links
from ticircuits.circuits.edges.wirings import Masked
from ticircuits.circuits.intervening.contrast import Contrast
from ticircuits.circuits.looking.scores import head_scores
from ticircuits.circuits.metrics import Metric, margin, score
from ticircuits.circuits.subject import Anatomy, Model
from ticircuits.errors import InputError
from ticircuits.runtime import counting
from ticircuits.tasks import Episodes

Corruption = str | Episodes | Corrupter


def corrupted(corrupt: Corruption, episodes: Episodes) -> str | Episodes:
    if not callable(corrupt):
        return corrupt
    if not isinstance(made := corrupt(episodes), Episodes):
        raise InputError(f"The function `corrupt` must return Episodes, not {type(made).__name__}.")
    return made


@checked
def make_circuit(model: Model, edges: Written, episodes: Episodes | None = None) -> Circuit:
    """A circuit from edges that you write down, to state, draw, change, compare or save.

    Args:
        model: Any HookedTransformer.
        edges: A list of (sender, receiver, input) or (sender, receiver, input, role), as for
            `run_circuit`.
        episodes: To score its heads on, which gives them their roles, such as "induction".

    Returns:
        A `Circuit` that is not yet tested.

    Examples:
        >>> len(circuits.make_circuit(model, [("embed", [(0, 0), (0, 1)], ["q", "k"])]))
        4
    """
    anatomy = Anatomy(model)
    links = tuple(read_links(anatomy.graph, edges))
    scores = pd.DataFrame() if episodes is None else head_scores(model, episodes)
    return Circuit(anatomy.graph, links, scores, model=anatomy.checksum())


@checked
@torch.no_grad()
def run_circuit(
    model: Model,
    episodes: Episodes,
    circuit: Circuit | Written,
    corrupt: Corruption | None = None,
    metric: Metric = margin,
) -> pd.DataFrame:
    """Run the model with only some edges. Every other edge carries a baseline.

    Args:
        model: Any HookedTransformer whose residual stream is the sum of its parts.
        episodes: To run, and to take means or donors from.
        circuit: A `Circuit`, or a list of (sender, receiver, input) or (sender, receiver, input,
            role). A sender is a (layer, head), `MLP(layer)` or "embed", and a receiver may also be
            "output". The input is a head's "q", "k" or "v", an MLP's "in", or "readout". The role
            is that of the token at which the edge is read; episodes of our tasks also know "pair"
            and "label". Each of the four may be a list, for every edge among its members.
        corrupt: What a cut edge carries: "resample", "mean" or "zero", corrupt episodes, or a
            function such as `flip_links` that makes them. By default, what the circuit was found
            with, or "resample" for one that you wrote.
        metric: `margin`, `output` or your own.

    Returns:
        For each episode, the metric of the `model`, of the `circuit`, and of the `empty` circuit.
        Unless that is the margin, a column `metric` names it. `circuit_agreement` sums it up,
        and `viz.plot` draws it.

    Examples:
        >>> first, second = ([(layer, head) for head in range(8)] for layer in (0, 1))
        >>> guess = [
        ...     ("embed", first, "v", "pair"),
        ...     (first, second, "k", "label"),
        ...     ("embed", second, ["q", "v"]),
        ...     (second, "output", "readout"),
        ... ]
        >>> table = circuits.run_circuit(model, episodes, guess)
        >>> circuits.circuit_agreement(table).accuracy.item() > 0.9
        True
    """
    links = read_links(Anatomy(model).graph, circuit)
    roles = list({link.role for link in links if link.role is not None})
    for role in roles:
        if role != "other" and not episodes.role(role).any():
            raise InputError(f"No token of these episodes has the role '{role}'.")
    if corrupt is None:
        corrupt = circuit.baseline if isinstance(circuit, Circuit) else "resample"
        if corrupt == GIVEN:
            raise InputError("This circuit was found against corrupt episodes. Give `corrupt=`.")
    contrast = Contrast(model, episodes, corrupted(corrupt, episodes))
    contrast.require_same_roles(roles)
    division = circuit.division if isinstance(circuit, Circuit) else ()
    subject, rows = contrast.subject, []
    with counting("Running a circuit", len(episodes)) as advance:
        for clean, other in contrast.edge_passes("A circuit"):
            chunk = clean.episodes
            mask, kinds = mask_of_links(subject.graph, links, chunk, division)
            wiring = Masked(subject.anatomy, other, contrast.start(clean, other), mask, kinds)
            outputs = clean.outputs, subject.outputs_rewired(chunk, wiring), other.outputs
            rows.append(torch.stack([score(metric, each, chunk) for each in outputs], dim=1))
            advance(len(chunk))
    whole, kept, empty = torch.cat(rows).double().cpu().T
    return by_episode(whole, kept, empty, metric)
