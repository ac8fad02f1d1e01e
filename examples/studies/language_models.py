"""Do pretrained language models copy like icl, or infer like regression?"""

import random

import pandas as pd
from common import Study, bars

import ticircuits as tic
from ticircuits import circuits

NUMBER_LINE = (
    "Imagine that these things stand on a number line, from the largest to the smallest.\n"
)
NAMED = " Is {first} bigger than {second}? {answer}\n"
N_HEADS = 12


def rows_of(cell, measure, evaluation):
    table = evaluation.by_group()[["accuracy", "accuracy_low", "accuracy_high"]]
    return [(cell, measure, *row) for row in table.itertuples()]


def with_named_comparison(lm, contexts):
    """The positive control has numbers for items, so that the model need not infer their order."""
    named = tic.language_model(lm, template=NAMED)
    nouns, numbers = (tic.evaluate(named, contexts, source=each) for each in ("context", "agree"))
    return [
        *rows_of(f"{lm.name}, named", "accuracy", nouns),
        *rows_of(f"{lm.name}, numbers", "accuracy", numbers),
    ]


def analyse(lm, contexts):
    rows = rows_of(lm.name, "accuracy", tic.evaluate(lm, contexts))
    prefixed = tic.language_model(lm, prefix=NUMBER_LINE)
    rows += rows_of(f"{lm.name}, number line", "accuracy", tic.evaluate(prefixed, contexts))
    rows += with_named_comparison(lm, contexts)

    # The heads are chosen on some prompts, and ablated on others.
    scores = circuits.induction_scores(lm.model, lm.episodes(24, "adjacent", seed=1)).induction
    best = list(scores.nlargest(N_HEADS).index)
    print(lm.name, scores[best].round(2).to_dict())
    sets = {"intact": [], "induction heads": best}
    for seed in range(study.options.seeds):  # as many heads from the same layers
        stream, chosen = random.Random(seed), []
        for layer, _ in best:
            options = [(layer, head) for head in range(lm.model.cfg.n_heads)]
            chosen += stream.sample([h for h in options if h not in best + chosen] or options, 1)
        sets[f"random {seed + 1}"] = chosen
    for name, heads in sets.items():
        with circuits.ablate(lm.model, heads):
            row = tic.evaluate(lm, contexts // 2).by_group().loc["adjacent"]
        rows.append(
            (lm.name, "ablated_margin", name, *row[["margin", "margin_low", "margin_high"]])
        )
        rows.append(
            (lm.name, "ablated_accuracy", name, *row[["accuracy", "accuracy_low", "accuracy_high"]])
        )
    return rows


study = Study(__file__, __doc__)
names = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
rows = [row for name in names for row in analyse(tic.language_model(name), contexts=32)]
table = pd.DataFrame(rows, columns=["cell", "measure", "name", "value", "low", "high"])
table = table.assign(
    model="transformer", seeds=1, cell=table.cell.str.replace("-135M-Instruct", "")
)
print(table.round(3).to_string())
drawn = table.replace({"cell": {"gpt2": "GPT-2"}}, regex=True)
plots = {
    "By group of pairs": bars(drawn, "accuracy", "Accuracy"),
    f"Adjacent pairs, with {N_HEADS} heads zeroed": bars(drawn, "ablated_margin", "Margin"),
}
study.publish(table, plots, "Two language models (with 95% intervals over contexts)")
