"""Does non-linear pre-training also give transitive inference?"""

import math

import pandas as pd
from common import Study

import ticircuits as tic
from ticircuits import viz


def sample_relu(world, n_contexts, generator):
    """y = relu(w·x) - relu(u·x). Unlike the `nonlinear` preset, it has a linear part."""
    n, stimuli = world.config.n_examples, world.config.stimuli
    width = 2 * stimuli.item_width
    x = world.normal(generator, n_contexts, n + 24, width)
    w = world.normal(generator, n_contexts, width, 2) / width**0.5
    first, second = (x @ w).relu().unbind(dim=2)
    y = (first - second) / (1 - 1 / math.pi) ** 0.5  # variance 1, as in `regression`
    x = x * stimuli.item_length / stimuli.item_width**0.5
    noise = world.config.sampler.y_noise * world.normal(generator, n_contexts, n)
    return tic.Batch(x[:, :n], y[:, :n] + noise, x[:, n:], y[:, n:])


study = Study(__file__, __doc__)
presets = study.sweep(["regression", "nonlinear"])
relu = study.sweep({"relu": tic.preset("regression")}, folder="relu", sampler=sample_relu)
table = pd.concat([presets.table, relu.table])
study.publish(table, viz.panels({"Pre-training": viz.group_plot(table)}, letters=""))
