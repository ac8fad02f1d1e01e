"""Direct attribution: the output as a sum of what each part writes straight to the readout."""

from dataclasses import replace

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.boundary import checked
from ticircuits.circuits.nodes import BIAS
from ticircuits.circuits.subject import Anatomy, Model, Subject, subject_for
from ticircuits.errors import InputError
from ticircuits.tasks import Episodes


def _parts(subject: Subject, chunk: Episodes, output: int | None) -> Float[Tensor, "batch part"]:
    anatomy, answers = subject.anatomy, chunk.answers
    whole = subject.run(chunk, anatomy.stream_sites)
    cache = replace(whole, values={k: chunk.at_answer(v)[:, None] for k, v in whole.values.items()})
    anatomy.require_additive(cache, "Direct attribution")
    final = cache[anatomy.final][:, 0]

    def said(outputs: Tensor) -> Tensor:
        return answers.output(outputs) if output is None else outputs[:, output]

    unembedding = anatomy.unembedding
    readout = answers.readout(unembedding) if output is None else unembedding[:, output]
    # With the norm's scale held at the value that it had, the readout is linear.
    readout = readout / anatomy.final_scale(final)

    def share(written: Tensor) -> Tensor:
        return (anatomy.without_scale(None, written) * readout).sum(dim=1)

    shares = [share(anatomy.written_by(node, cache.values)[:, 0]) for node in anatomy.graph.senders]
    biases = torch.stack([anatomy.bias(layer, "o") for layer in range(anatomy.graph.n_layers)])
    at_zero = anatomy.read_out(torch.zeros_like(final[:1])).expand(len(final), -1)
    parts = torch.stack([*shares, share(biases.sum(dim=0)) + said(at_zero)], dim=1)
    if ((parts.sum(dim=1) - said(cache.outputs)).abs() > 1e-4 * (1 + parts.abs().sum(dim=1))).any():
        raise InputError("The parts do not sum to the output: a hook changes the readout.")
    return parts


@checked
@torch.no_grad()
def contributions(model: Model, episodes: Episodes, output: int | None = None) -> pd.DataFrame:
    """Split each episode's output exactly into what each part writes straight to the readout.

    A final norm is taken at the scale that it actually had in that episode.

    Args:
        model: Any HookedTransformer.
        episodes: Any.
        output: Which of several outputs. By default the first, or target minus foil.

    Returns:
        A row for each episode, which sums to its output, and a column for each (layer, head), as in
        every table of parts. Where a part is no head, `head` is "embed", "mlp" or "bias".

    Examples:
        >>> circuits.contributions(model, episodes).shape
        (48, 18)
    """
    subject = subject_for(model, episodes)
    anatomy = subject.anatomy
    if output is not None and output not in range(anatomy.d_out):
        raise InputError(f"No output {output}: the model has {anatomy.d_out}.")
    if anatomy.caps_logits:
        raise InputError("This model caps its logits, so they are no sum of what its parts write.")
    parts = torch.cat(subject.map_chunks(episodes, lambda chunk: _parts(subject, chunk, output)))
    columns = anatomy.graph.index([*anatomy.graph.senders, BIAS])
    return pd.DataFrame(parts.double().cpu().numpy(), columns=columns).rename_axis("episode")


@checked
def direct_attribution(model: Model, episodes: Episodes, output: int | None = None) -> pd.DataFrame:
    """Each part's mean contribution to the margin. What it does through later parts is theirs.

    Args:
        model: Any HookedTransformer.
        episodes: Any.
        output: Which of several outputs. By default the first, or target minus foil.

    Returns:
        By layer and head, as in `contributions`: the `margin` and the `stderr` of that.

    Examples:
        >>> circuits.direct_attribution(model, episodes).margin.idxmax()[0] == 1
        np.True_
    """
    parts = contributions(model, episodes, output)
    episodes.answers.require_scorable(1 if output is not None else Anatomy(model).d_out)
    if output is not None and episodes.answers.classes is not None:
        raise InputError("These episodes have foils, so their margin is not that of one output.")
    signed = parts.mul(episodes.answers.signs.tolist(), axis=0)
    return pd.DataFrame({"margin": signed.mean(), "stderr": signed.sem()})
