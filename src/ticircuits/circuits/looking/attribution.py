"""Direct attribution: the output as a sum of what each part writes straight to the readout."""

from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from ticircuits.circuits.nodes import EMBED
from ticircuits.circuits.subject import Model, Subject, plain_subject
from ticircuits.errors import InputError
from ticircuits.tasks import Episodes


def _parts(subject: Subject, episodes: Episodes, output: int | None) -> dict[str, Tensor]:
    whole, answers = subject.prepare(episodes), episodes.answers
    cache = replace(
        whole, values={k: episodes.at_answer(v)[:, None] for k, v in whole.values.items()}
    )
    subject.require_additive(cache, "Direct attribution")
    final = cache["resid_post", subject.last][:, 0]

    def said(outputs: Tensor) -> Tensor:
        return answers.output(outputs) if output is None else outputs[:, output]

    unembedding = subject.unembedding
    readout = answers.readout(unembedding) if output is None else unembedding[:, output]
    # With the norm's scale held at the value that it had, the readout is linear.
    readout = readout / subject.final_scale(final)

    def share(written: Tensor) -> Tensor:
        return (subject.without_scale(None, written) * readout).sum(dim=1)

    parts = {
        "embedding" if node == EMBED else str(node): share(subject.written_by(node, cache)[:, 0])
        for node in subject.graph.senders
    }
    biases = torch.stack([subject.shared_bias(layer) for layer in range(subject.last + 1)])
    parts["bias"] = share(biases.sum(dim=0)) + said(subject.read_out(torch.zeros_like(final)))
    total = torch.stack(list(parts.values()))
    if ((total.sum(dim=0) - said(cache.outputs)).abs() > 1e-3 * (1 + total.abs().sum(dim=0))).any():
        raise InputError("The parts do not sum to the output: this model's readout is not linear.")
    return parts


@torch.no_grad()
def contributions(model: Model, episodes: Episodes, output: int | None = None) -> pd.DataFrame:
    """Split each episode's output exactly into what each part writes straight to the readout.

    A final norm is taken at the scale that it actually had in that episode.

    Args:
        model: Any HookedTransformer.
        episodes: Any.
        output: Which of several outputs. By default the first, or target minus foil.

    Returns:
        A row for each episode, which sums to its output, and a column for the `embedding`, each
        head and MLP, and the `bias`.

    Examples:
        >>> circuits.contributions(model, episodes).shape
        (48, 18)
    """
    subject = plain_subject(model, episodes)
    if output is not None and output not in range(subject.d_out):
        raise InputError(f"No output {output}: the model has {subject.d_out}.")
    pieces = subject.map_chunks(episodes, lambda chunk: _parts(subject, chunk, output))
    frames = [pd.DataFrame({name: v.tolist() for name, v in piece.items()}) for piece in pieces]
    return pd.concat(frames, ignore_index=True).rename_axis(index="episode", columns="part")


def direct_attribution(model: Model, episodes: Episodes, output: int | None = None) -> pd.DataFrame:
    """Each part's mean contribution to the margin. What it does through later parts is theirs.

    Args:
        model, episodes, output: As for `contributions`.

    Returns:
        By part, its `margin` and the `stderr` of that.

    Examples:
        >>> circuits.direct_attribution(model, episodes).margin.idxmax().startswith("L1")
        True
    """
    parts = contributions(model, episodes, output)
    episodes.answers.require_scorable(1 if output is not None else plain_subject(model).d_out)
    if output is not None and episodes.answers.classes is not None:
        raise InputError("These episodes have foils, so their margin is not that of one output.")
    signed = parts.mul(episodes.answers.signs.tolist(), axis=0)
    return pd.DataFrame({"margin": signed.mean(), "stderr": signed.sem()})
