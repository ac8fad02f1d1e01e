"""Precision and recall of our circuits, on programs that Tracr compiles (Lindner et al., 2023).

    pip install tracr-pypi  # brings JAX; ticircuits needs neither
    python benchmarks/tracr_circuits.py

Tracr gives each variable of a program its own coordinates of the residual stream. An edge is the
program's if its sender writes a coordinate that its receiver reads, and such edges lead on to the
output. Resampling cannot change a coordinate that is the same for every input, so there only the
others count. All of that is read from Tracr's weights and its own pass on every input.
"""

from itertools import product

import numpy as np
import pandas as pd
import torch
from tracr.compiler import compiling, lib
from tracr.rasp import rasp
from transformer_lens import HookedTransformer, HookedTransformerConfig

import ticircuits as tic
from ticircuits import circuits

VOCABULARY = (1, 2, 3, 4)
LENGTH = 5
KEEP = 0.99
ROUNDING = 1e-4
PROGRAMS = {
    "frac_prevs": lib.make_frac_prevs(rasp.tokens == 1),
    "pair_balance": lib.make_pair_balance(rasp.tokens, open_token=1, close_token=2),
    "hist": lib.make_hist(),
    "sort": lib.make_sort(rasp.tokens, rasp.tokens, max_seq_len=LENGTH, min_key=1),
    "sort_freq": lib.make_sort_freq(LENGTH),
    "reverse": lib.make_reverse(rasp.tokens),
}


def converted(compiled, output_label):
    """The compiled weights in a HookedTransformer."""
    config, labels = compiled.model_config, compiled.residual_labels
    weights = {
        f"{module}/{name}": torch.tensor(np.array(value))
        for module, values in compiled.params.items()
        for name, value in values.items()
    }
    is_output = [label.split(":")[0] == output_label for label in labels]
    model = HookedTransformer(
        HookedTransformerConfig(
            n_layers=config.num_layers,
            n_heads=config.num_heads,
            d_head=config.key_size,
            d_mlp=config.mlp_hidden_size,
            d_model=len(labels),
            d_vocab=len(weights["token_embed/embeddings"]),
            d_vocab_out=sum(is_output),
            n_ctx=LENGTH + 1,
            act_fn="relu",
            attention_dir="bidirectional",
            normalization_type=None,
            device="cpu",
        )
    )
    # Tracr's biases are all zero, as a new HookedTransformer's are.
    with torch.no_grad():
        model.W_E.copy_(weights["token_embed/embeddings"])
        model.W_pos.copy_(weights["pos_embed/embeddings"])
        model.W_U.copy_(torch.eye(len(labels))[:, is_output])
        for layer, block in enumerate(model.blocks):
            prefix = f"transformer/layer_{layer}"
            for ours, theirs in (("W_Q", "query"), ("W_K", "key"), ("W_V", "value")):
                by_head = weights[f"{prefix}/attn/{theirs}/w"].chunk(config.num_heads, dim=1)
                getattr(block.attn, ours).copy_(torch.stack(by_head))
            block.attn.W_O.copy_(weights[f"{prefix}/attn/linear/w"].view_as(block.attn.W_O))
            block.mlp.W_in.copy_(weights[f"{prefix}/mlp/linear_1/w"])
            block.mlp.W_out.copy_(weights[f"{prefix}/mlp/linear_2/w"])
    return model


def depth(layer, head):
    return layer + 0.5 if head == "mlp" else layer


def program_edges(model, counted):
    """Edges that carry a `counted` coordinate towards the output, as `score_edges` names them."""
    writes = {(-1, "embed"): model.W_E.any(dim=0) | model.W_pos.any(dim=0)}
    reads = {}
    for layer, block in enumerate(model.blocks):
        for head in range(model.cfg.n_heads):
            # Tracr fills W_K and W_O with projections, so only the products say what is used.
            qk = block.attn.W_Q[head] @ block.attn.W_K[head].T
            ov = block.attn.W_V[head] @ block.attn.W_O[head]
            writes[layer, head] = ov.any(dim=0)
            reads[layer, head, "q"] = qk.any(dim=1)
            reads[layer, head, "k"] = qk.any(dim=0)
            reads[layer, head, "v"] = ov.any(dim=1)
        writes[layer, "mlp"] = block.mlp.W_out.any(dim=0)
        reads[layer, "mlp", "in"] = block.mlp.W_in.any(dim=1)
    output = (model.cfg.n_layers, "output")
    reads[*output, "readout"] = model.W_U.any(dim=1)

    edges = set()
    needed = {output}
    for reader in reversed(reads):
        if reader[:2] in needed:
            earlier = [each for each in writes if depth(*each) < depth(*reader[:2])]
            writers = sum(writes[each] & reads[reader] for each in earlier)
            assert writers.max() <= 1, f"{reader} reads a coordinate that two parts write."
            senders = [each for each in earlier if (writes[each] & reads[reader] & counted).any()]
            edges.update((*sender, *reader) for sender in senders)
            needed.update(senders)
    return edges


def episodes_of(tokens, answers, n_outputs):
    """Each input once, asked at a random position. A class is set against a random other one."""
    generator = torch.Generator().manual_seed(0)
    positions = torch.randint(1, LENGTH + 1, (len(tokens),), generator=generator)
    targets = answers[torch.arange(len(tokens)), positions]
    if n_outputs == 1:
        return tic.Episodes(tokens, targets, answer_at=positions)
    shifts = torch.randint(1, n_outputs, (len(tokens),), generator=generator)
    return tic.Episodes(tokens, targets, foils=(targets + shifts) % n_outputs, answer_at=positions)


def closeness(outputs, episodes):
    """For programs that give a number, whose mean would be the same under resampling."""
    return -((outputs[:, 0] - episodes.targets) ** 2)


def precision_of_top(scores, right):
    """Among as many edges as are right, so it is also the recall. Ties share the last places."""
    is_right = scores.index.isin(right)
    cutoff = scores.nlargest(len(right)).min()
    above, tied = scores > cutoff, scores == cutoff
    hits = is_right[above].sum() + (len(right) - above.sum()) * is_right[tied].mean()
    return hits / len(right)


def graded(model, episodes, metric, method, right):
    scores = circuits.score_edges(model, episodes, method, metric).effect.abs()
    circuit = circuits.find_circuit(model, episodes, keep=KEEP, method=method, metric=metric)
    levels = circuit.graph.levels
    found = {(*levels(link.sender), *levels(link.receiver), link.input) for link in circuit.links}
    written = [(edge[:2], edge[2:4], edge[4]) for edge in right]
    own_run = circuits.run_circuit(model, episodes, written, method, metric)
    return {
        "edges": len(scores),
        "right": len(right),
        "their R²": circuits.circuit_agreement(own_run).r2,
        "chance": len(right) / len(scores),
        "score_edges": precision_of_top(scores, right),
        "found": len(found),
        "precision": len(found & right) / len(found),
        "recall": len(found & right) / len(right),
        "R²": circuit.r2,
        "missed": sorted(right - found, key=str),
    }


def rows_of(program):
    compiled = compiling.compile_rasp_to_model(program, set(VOCABULARY), LENGTH)
    inputs = [[compiling.COMPILER_BOS, *each] for each in product(VOCABULARY, repeat=LENGTH)]
    tokens = torch.tensor([compiled.input_encoder.encode(each) for each in inputs])
    theirs = compiled.forward(compiled.params, tokens.numpy())
    answers = torch.tensor(np.array(theirs.unembedded_output))
    stream = torch.tensor(np.array(theirs.transformer_output.output))

    model = converted(compiled, program.label)
    logits = model(tokens)[:, 1:]
    is_categorical = rasp.is_categorical(program)
    said = logits.argmax(dim=2) if is_categorical else logits[..., 0]
    torch.testing.assert_close(said, answers[:, 1:], check_dtype=False)
    torch.testing.assert_close(logits, stream[:, 1:] @ model.W_U, atol=ROUNDING, rtol=0)

    episodes = episodes_of(tokens, answers, model.cfg.d_vocab_out)
    metric = circuits.margin if is_categorical else closeness
    varies = (stream.amax(dim=0) - stream.amin(dim=0) > ROUNDING).any(dim=0)
    counted = {"resample": varies, "zero": torch.ones_like(varies)}
    return {
        method: graded(model, episodes, metric, method, program_edges(model, coordinates))
        for method, coordinates in counted.items()
    }


if __name__ == "__main__":
    rows = {
        (method, name): row
        for name, program in PROGRAMS.items()
        for method, row in rows_of(program).items()
    }
    table = pd.DataFrame.from_dict(rows, orient="index").sort_index(level=0, sort_remaining=False)
    print(table.drop(columns="missed").round(2).to_string())
    for (method, name), missed in table.missed.items():
        if missed:
            print(f"find_circuit missed in {name}, by {method}: {missed}")
