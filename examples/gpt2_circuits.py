"""The published heads of GPT-2 small, found by the same calls as those of our own models.

Induction heads are from Olsson et al. (2022), and the rest from Wang et al. (2022). It downloads
openai-community/gpt2 (550 MB).

python examples/gpt2_circuits.py [--circuit]
"""

import random
import sys

import torch

import ticircuits as tic
from ticircuits import circuits

NAMES = "Anna Peter Laura James Sarah David Emma Paul Alice Mark Julia Tom".split()  # noqa: SIM905
SENTENCES = [
    "When {} and {} got to the station, {} passed the ticket to",
    "After {} and {} finished lunch, {} handed a book to",
    "While {} and {} were waiting at the old school, {} gave a pen to",
]


def repeated_tokens(model, count=12, length=24):
    """Random tokens, and then the same again up to the last but one."""
    first = torch.randint(1000, 10_000, (count, length), generator=torch.Generator().manual_seed(0))
    start = torch.full((count, 1), model.tokenizer.bos_token_id)
    tokens = torch.cat([start, first, first[:, :-1]], dim=1)
    return tic.Episodes(tokens, first[:, -1], {"matching_label": length}, foils=first[:, 0])


def indirect_objects(model, count):
    """Sentences that should end in the name said once, and the same with three other names."""
    stream, texts, answers = random.Random(0), {"clean": [], "corrupt": []}, []
    for number in range(count):
        receiver, giver, *others = stream.sample(NAMES, 5)
        both = (receiver, giver) if number % 2 else (giver, receiver)
        texts["clean"].append(SENTENCES[number % 3].format(*both, giver))
        texts["corrupt"].append(SENTENCES[number % 3].format(*others))
        answers.append([model.to_single_token(f" {name}") for name in (receiver, giver)])
    targets, foils = torch.tensor(answers).T
    for tokens in map(model.to_tokens, texts.values()):
        real = tokens != model.tokenizer.pad_token_id
        real[:, 0] = True  # GPT-2 starts with the token that it pads with
        yield tic.Episodes(tokens, targets, foils=foils, attention_mask=real)


def published_heads(model, count=16):
    scores = circuits.head_scores(model, repeated_tokens(model))
    clean, corrupt = indirect_objects(model, count)
    direct = circuits.direct_attribution(model, clean).margin[scores.index]
    movers = list(direct.nlargest(3).index)
    earlier = [(layer, head) for layer in (7, 8) for head in range(12)]
    paths = circuits.patch_paths(model, clean, corrupt, earlier, "q", receivers=movers)
    into_queries = paths.effect.groupby(["sender_layer", "sender_head"]).sum()
    return {
        "previous token": scores.previous_token.nlargest(1),
        "induction": scores.induction.nlargest(5),
        "name movers": direct.nlargest(3),
        "negative name movers": direct.nsmallest(2),
        "inhibition": into_queries.nsmallest(4),
    }


if __name__ == "__main__":
    gpt2 = tic.language_model("openai-community/gpt2").model
    for kind, heads in published_heads(gpt2).items():
        print(f"{kind}:", heads.round(2).to_dict())
    if "--circuit" in sys.argv:
        clean, corrupt = indirect_objects(gpt2, 48)
        circuit = circuits.find_circuit(
            gpt2, clean, corrupt=corrupt, metric=circuits.margin, keep=0.7
        )
        print(circuit.summary, circuit.heads, circuit.curve.round(2), sep="\n")
