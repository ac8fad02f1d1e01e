"""The paper's Figure 1E: rhesus macaques' accuracy on each pair of seven items."""

from itertools import combinations

import pandas as pd

from ticircuits.config import TaskSettings

CREDIT = (
    "The macaques' accuracies are means over 57 sessions, from Jensen, Muñoz, Alkan, Ferrera and "
    "Terrace (2015), PLoS Computational Biology 11(9), as given by Lippl, Kay, Jensen, Ferrera and "
    "Abbott (2024)."
)
# AB to AG, then BC to BG, and so on.
_ACCURACY = (
    *(0.725, 0.819, 0.863, 0.885, 0.906, 0.931),
    *(0.663, 0.770, 0.805, 0.837, 0.901),
    *(0.624, 0.695, 0.747, 0.845),
    *(0.597, 0.650, 0.804),
    *(0.541, 0.763),
    0.736,
)


def macaques() -> pd.DataFrame:
    """In the form of `Evaluation.by_pair(ordered=False)`."""
    task = TaskSettings().build()
    rows = {
        task.name(pair): (task.group(pair), task.signed_distance(pair), accuracy)
        for pair, accuracy in zip(combinations(range(7), 2), _ACCURACY, strict=True)
    }
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["group", "distance", "accuracy"])
    return table.sort_values("distance", kind="stable").rename_axis("pair")
