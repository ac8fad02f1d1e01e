"""Does non-linear pre-training also give transitive inference?"""

import math

import pandas as pd
import torch
from common import Study, groups

import ticircuits as tic
from ticircuits.tasks import SAMPLERS


def sample_relu(world, n_contexts, generator):
    """y = relu(w·x) - relu(u·x). Unlike the `nonlinear` preset, it has a linear part."""
    linear = SAMPLERS["regression"](world, n_contexts, generator)  # for its x
    x, n = torch.cat([linear.examples, linear.queries], dim=1), world.config.n_examples
    w = world.normal(generator, n_contexts, x.shape[2], 2)
    first, second = (x @ w / (2**0.5 * world.config.stimuli.item_length)).relu().unbind(dim=2)
    y = (first - second) / (1 - 1 / math.pi) ** 0.5  # variance about 1, as in `regression`
    noise = world.config.sampler.y_noise * world.normal(generator, n_contexts, n)
    return tic.Batch(x[:, :n], y[:, :n] + noise, x[:, n:], y[:, n:])


study = Study(__file__, __doc__)
presets = study.sweep(["regression", "nonlinear"])
relu = study.sweep(
    {"relu": tic.preset("regression")}, folder="relu", sampler=sample_relu, resume=True
)
table = pd.concat([presets.table, relu.table])
words = {"regression": "linear", "nonlinear": "no linear part", "relu": "two ReLUs"}
plots = {"": groups(table, x_title="The function", words=words)}
study.publish(table, plots, "After regression on other functions")
