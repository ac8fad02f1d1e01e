import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # pytest runs one process a core

import pytest
import torch
from helpers import hand_built
from hypothesis import settings

import ticircuits as tic
from ticircuits.items import resnet

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TICIRCUITS_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def encoded(monkeypatch):
    """A quick stand-in for ResNet18. The list counts the images that went through it."""
    counts = []

    def network(pixels):
        counts.append(len(pixels))
        return torch.nn.functional.adaptive_avg_pool2d(pixels, 5).flatten(1)

    monkeypatch.setattr(resnet, "_network", lambda: network)
    return counts


@pytest.fixture
def icl():
    return tic.load("icl", device="cpu")


@pytest.fixture
def built():
    return hand_built()
