"""Prompts for GPT-2 that should end in the name said once. Each has 15 tokens.

This file also runs under an earlier release, so it keeps to what that has.
"""

import random

import torch

import ticircuits as tic

NAMES = """
    Anna Peter Laura James Sarah David Emma Paul Alice Mark Julia Tom Mary John Kate Robert Helen
    George Rachel Simon Lucy Daniel Claire Adam
""".split()  # noqa: SIM905
PLACES = ["station", "school", "office", "garden", "market", "hospital"]
THINGS = ["ticket", "book", "drink", "ring", "basket", "pen"]
SENTENCE = "When {} and {} got to the {}, {} gave a {} to"


def prompts(model, count, differ_from=11, seed=0):
    """Clean and corrupt ones. From the 11th token the giver is swapped; from the 3rd, all names."""
    stream, texts, answers = random.Random(seed), ([], []), []
    for number in range(count):
        receiver, giver, *others = stream.sample(NAMES, 5)
        both = (receiver, giver) if number % 2 else (giver, receiver)
        place, thing = stream.choice(PLACES), stream.choice(THINGS)
        *named, subject = (*both, receiver) if differ_from == 11 else others
        texts[0].append(SENTENCE.format(*both, place, giver, thing))
        texts[1].append(SENTENCE.format(*named, place, subject, thing))
        answers.append([model.to_single_token(f" {name}") for name in (receiver, giver)])
    targets, foils = torch.tensor(answers).T
    clean, corrupt = (tic.Episodes(model.to_tokens(each), targets, foils=foils) for each in texts)
    assert clean.tokens.shape[1] == 15
    assert (clean.tokens != corrupt.tokens).any(dim=0).int().argmax() == differ_from - 1
    return clean, corrupt
