"""Items as researchers bring them."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import picture, quick, write_pictures
from PIL import Image

import ticircuits as tic
from ticircuits.items import prepare_items

MATRIX = np.random.default_rng(0).normal(size=(30, 6)).round(4)
NAMES = [f"word {row}" for row in range(30)]


def load(source):
    return tic.load_stimuli(source, progress=False)


def prepared(source, name="icl", **changes):
    return prepare_items(load(source), tic.preset(name, **changes))


def test_arrays_and_npz(tmp_path):
    np.savez(tmp_path / "one.npz", MATRIX)
    np.savez_compressed(tmp_path / "named.npz", **dict(zip(NAMES, MATRIX, strict=True)))
    sources = [*tmp_path.iterdir(), torch.tensor(MATRIX), pd.DataFrame(MATRIX, NAMES)]
    assert {load(source).digest for source in sources} == {load(MATRIX).digest}
    np.savez(tmp_path / "pickle.npz", np.array([[{"a": 1}]]))
    with pytest.raises(tic.InputError, match="pickle"):
        load(tmp_path / "pickle.npz")


@pytest.mark.parametrize("unit", [1e-60, 1e-14, 1e60])
def test_the_unit_makes_no_difference(unit):
    def similarities(vectors):
        items = prepared(vectors, "iwl", n_items=10)  # too few to hold any out
        rows = items.vectors[[items.names.index(f"array[{row}]") for row in range(30)]]
        return rows @ rows.T

    assert torch.allclose(similarities(MATRIX * unit), similarities(MATRIX), atol=1e-4)


@pytest.mark.parametrize("count", [30, 200])
def test_one_hot_items_that_are_held_out_stay_apart_and_within_what_training_spans(count):
    items = prepared(np.eye(count))
    cosines = items.held_out @ items.held_out.T / 9 - torch.eye(len(items.held_out))
    assert cosines.max() < 0.8
    assert torch.linalg.matrix_rank(items.vectors) == torch.linalg.matrix_rank(items.train[7:])


@pytest.mark.parametrize(
    ("vectors", "changes", "message"),
    [
        (np.arange(30.0)[:, None] ** 2 * np.ones(4), {}, "coincide"),
        (np.vstack([np.eye(4), -np.eye(4), np.zeros(4)]), {}, r"array\[8\] vanishes"),
        (MATRIX * 1e-14, {"raw_items": True}, "Leave out raw_items"),
    ],
)
def test_items_that_a_model_could_not_tell_apart_are_refused(vectors, changes, message):
    with pytest.raises(tic.InputError, match=message):
        prepared(vectors, "iwl", **changes)


def test_seven_stimuli_are_enough_for_iwl():
    seven = pd.DataFrame(MATRIX[:7], NAMES[:7])
    run = tic.train("iwl", items=seven, ranking=NAMES[:7], steps=100, records=1, progress=False)
    assert list(run.item_names.values()) == NAMES[:7]
    assert tic.evaluate(run, 16).by_group().accuracy["adjacent"] >= 0.95
    with pytest.raises(tic.InputError, match="Too few items: 7"):
        quick("icl", items=seven)


def test_a_test_on_seven_items_of_ones_own(icl):
    episodes = icl.episodes(64, items=np.eye(7))
    assert len(episodes.origin.batch.examples.reshape(-1, 32).unique(dim=0)) == 7
    assert tic.evaluate(icl, 32, items=np.eye(7)).by_group().accuracy["adjacent"] >= 0.95
    with pytest.raises(tic.InputError, match="cannot be tested on others"):
        tic.evaluate(tic.load("iwl"), items=np.eye(7))


def test_every_still_format_gives_the_same_item_and_the_counts_are_told(tmp_path, encoded, capsys):
    for suffix in ("png", "bmp", "tif", "gif", "ppm", "tga", "webp"):
        picture(0, "L").save(tmp_path / f"same.{suffix}", lossless=True)
    picture(1).save(tmp_path / "other.jfif")
    (tmp_path / "notes.pdf").write_text("stray")
    assert len(tic.load_stimuli(tmp_path).names) == 2
    assert "Read 8 image files, merged 6 duplicates, and skipped 1 other" in capsys.readouterr().err
    picture(0).save(tmp_path / "film.gif", save_all=True, append_images=[picture(1)])
    with pytest.raises(tic.InputError, match=r"film\.gif: it has several frames"):
        load(tmp_path)


def test_white_on_transparent_is_not_blank(tmp_path, encoded):
    for number in range(3):
        chalk = Image.new("RGBA", (12, 12), (255, 255, 255, 0))
        chalk.putpixel((number, 4), (255, 255, 255, 255))
        chalk.save(tmp_path / f"{number}.png")
    assert len(load(tmp_path).features.unique(dim=0)) == 3


@pytest.mark.parametrize(("scale", "kind"), [(16, np.uint16), (256, np.uint16), (1 / 256, "f4")])
def test_deep_images_equal_their_eight_bit_versions(tmp_path, encoded, scale, kind):
    for folder in ("plain", "deep"):
        (tmp_path / folder).mkdir()
    for number, dimmer in enumerate((1, 8)):  # the dark one must stay dark
        pixels = np.asarray(picture(number, "L")) // dimmer
        Image.fromarray(pixels).save(tmp_path / f"plain/{number}.png")
        deep = (pixels.astype(float) * scale).astype(kind)
        Image.fromarray(deep).save(tmp_path / f"deep/{number}.tif")
    assert load(tmp_path / "deep").digest == load(tmp_path / "plain").digest


@pytest.mark.parametrize("sizes", [(100, 8), (50, 50), (60, 20, 20, 5, 3)])
def test_about_a_fifth_is_held_out_whatever_the_folders(tmp_path, encoded, sizes):
    for number, size in enumerate(sizes):
        write_pictures(tmp_path / str(number), size, first=1000 * number)
    loaded = load(tmp_path)
    for seed in range(6):
        assert 0.1 <= len(prepared(loaded, seed=seed).held_out) / sum(sizes) <= 0.3
