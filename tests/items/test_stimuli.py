import shutil
import urllib.error
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import needs, picture, write_pictures
from PIL import Image

import ticircuits as tic
from ticircuits.items import images, prepare_items, resnet, stimuli, vectors

CONFIG = tic.preset("icl", item_width=4)


def load(*paths):
    return tic.load_stimuli(list(paths), progress=False)


def test_a_zip_a_folder_and_both_give_the_same_items(tmp_path, encoded):
    folder = write_pictures(tmp_path / "set", folders=6)
    archive = shutil.make_archive(tmp_path / "copy", "zip", folder)
    loaded = [load(folder), load(archive), load(archive, folder, folder)]
    assert len({each.digest for each in loaded}) == 1
    assert torch.equal(loaded[0].features, loaded[2].features)
    assert sum(encoded) == 30  # the later loads came from the cache


def test_files_as_people_save_them(tmp_path, encoded):
    clean, messy = write_pictures(tmp_path / "clean"), tmp_path / "messy"
    (messy / "__MACOSX").mkdir(parents=True)
    for number in range(30):
        mode, suffix = ("L", "RGB", "RGBA", "LA", "P")[number % 5], (".PNG", ".Png")[number % 2]
        picture(number, "L").convert(mode).save(messy / f"other name {number}{suffix}", "PNG")
    Image.fromarray(np.asarray(picture(0, "L")).astype(np.uint16) * 257).save(messy / "deep.png")
    for stray in (".DS_Store", "._item.png", "__MACOSX/a.png", "notes.txt", "Thumbs.db"):
        (messy / stray).write_bytes(b"\0")
    assert load(messy).digest == load(clean).digest


def test_transparent_is_white_and_photos_are_upright(tmp_path, encoded):
    ink = Image.new("RGBA", (12, 12), (0, 0, 0, 0))
    ink.putpixel((3, 4), (0, 0, 0, 255))
    paper = Image.new("RGB", (12, 12), "white")
    paper.putpixel((3, 4), (0, 0, 0))
    exif = Image.Exif()
    exif[274] = 3  # "upside down"
    ink.save(tmp_path / "ink.png")
    paper.save(tmp_path / "paper.png")
    paper.rotate(180).save(tmp_path / "turned.png", exif=exif)
    picture(1).save(tmp_path / "photo.JPEG")
    assert sorted(load(tmp_path).names) == ["ink", "photo"]


def test_a_damaged_cache_is_rebuilt(tmp_path, encoded):
    before = load(write_pictures(tmp_path))
    next(resnet.cache_folder().rglob("*.safetensors")).write_bytes(b"x")
    assert torch.equal(load(tmp_path).features, before.features)
    assert sum(encoded) == 31


@pytest.mark.parametrize("seed", range(3))
def test_held_out_items_share_no_folder_with_training(tmp_path, encoded, seed):
    items = prepare_items(load(write_pictures(tmp_path, 60, 12)), CONFIG.replace(seed=seed))
    folders = [name.split("/")[0] for name in items.names]
    assert not set(folders[: items.n_train]) & set(folders[items.n_train :])
    assert torch.allclose(items.vectors.norm(dim=1), torch.tensor(3.0))


def test_whitening_never_sees_held_out_items(tmp_path, encoded):
    loaded = load(write_pictures(tmp_path, 40))
    items = prepare_items(loaded, CONFIG)
    features = loaded.features.clone()
    features[[loaded.names.index(name) for name in items.names[items.n_train :]]] *= 100
    assert torch.equal(prepare_items(replace(loaded, features=features), CONFIG).train, items.train)


def test_ranking_chooses_the_hierarchy(tmp_path, encoded):
    loaded = load(write_pictures(tmp_path, 30, 3))
    config = CONFIG.replace(regime="iwl", n_items=3, ranking="item7,item1.png,group2/item5")
    assert prepare_items(loaded, config).names[:3] == (
        "group1/item7",
        "group1/item1",
        "group2/item5",
    )
    with pytest.raises(tic.InputError, match="Unknown item 'item99'"):
        prepare_items(loaded, config.replace(ranking="item7,item1,item99"))


def test_vector_files(tmp_path):
    matrix = torch.randn(30, 6, generator=torch.Generator().manual_seed(0))
    np.save(tmp_path / "a.npy", np.asfortranarray(matrix.numpy().astype(">f8")))
    safetensors.torch.save_file({"all": matrix}, tmp_path / "b.SAFETENSORS")
    named = {f"word{row}": vector.clone() for row, vector in enumerate(matrix)}
    safetensors.torch.save_file(named, tmp_path / "c.safetensors")
    loaded = [load(path) for path in sorted(tmp_path.iterdir())]
    assert len({each.digest for each in loaded}) == 1
    assert torch.equal(loaded[2].features[loaded[2].names.index("word3")], matrix[3])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([{"a": 1}]), "Python objects"),
        (np.ones(5), r"shape \(items, width\)"),
        (np.array([[1, 2], [np.nan, 3]]), r"v\[1\] .* NaN"),
        (np.array([["a"]]), "real numbers"),
        (np.ones((40, 3)), "Too few items: 1 distinct"),
    ],
)
def test_bad_vectors(tmp_path, array, message):
    np.save(tmp_path / "v.npy", array)
    with pytest.raises(tic.InputError, match=message):
        prepare_items(load(tmp_path / "v.npy"), CONFIG)


@pytest.mark.parametrize(
    "name", ["bad.png", "bad.zip", "bad.npy", "bad.npz", "bad.csv", "bad.safetensors"]
)
@pytest.mark.parametrize("content", [b"", b"not what it says"])
def test_a_corrupt_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(tic.InputError, match=name):
        load(tmp_path / name)


def test_a_truncated_image_is_named_before_any_encoding(tmp_path, encoded):
    path = write_pictures(tmp_path) / "item9.png"
    path.write_bytes(path.read_bytes()[:90])
    with pytest.raises(tic.InputError, match=r"item9\.png"):
        load(tmp_path)
    assert not encoded


@pytest.mark.parametrize(
    ("module", "limit"),
    [
        (images, "MAX_IMAGE_BYTES"),
        (images, "MAX_IMAGE_PIXELS"),
        (stimuli, "MAX_ITEMS"),
        (vectors, "MAX_NUMBERS"),
    ],
)
def test_size_limits(tmp_path, monkeypatch, module, limit):
    np.save(write_pictures(tmp_path) / "v.npy", np.eye(30))
    monkeypatch.setattr(module, limit, 20)
    with pytest.raises(tic.InputError, match=r"limit|more than"):
        load(tmp_path / "v.npy" if module is vectors else tmp_path)


def offline(*_, **__):
    raise urllib.error.URLError("no route")


def test_downloads_without_a_network(tmp_path, monkeypatch):
    monkeypatch.setattr("torchvision.datasets.utils.download_url", offline)
    with pytest.raises(tic.InputError, match="Could not download Omniglot"):
        load("omniglot")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    resnet._network.cache_clear()
    with pytest.raises(tic.InputError, match="Could not download the ResNet18 weights"):
        load(write_pictures(tmp_path))


def test_omniglot_reads_both_splits_that_torchvision_fetches(tmp_path, monkeypatch, encoded):
    def download(_, root, filename, md5):
        split = filename.removesuffix(".zip")
        write_pictures(tmp_path / split / split, 12, 3, first=50 * ("evaluation" in split))
        shutil.make_archive(f"{root}/{split}", "zip", tmp_path / split)

    monkeypatch.setattr("torchvision.datasets.utils.download_url", download)
    assert load("omniglot").description.startswith("24 images in 6 folders")


def test_the_real_resnet_tells_shapes_apart(tmp_path):
    try:
        resnet._network()
    except tic.InputError:
        needs(False, "the ResNet18 weights")
        raise
    for name, (across, shift) in {"a": (True, 0), "b": (True, 2), "c": (False, 0)}.items():
        stripes = np.tile((np.arange(64) + shift) // 8 % 2 * 255, (64, 1)).astype(np.uint8)
        Image.fromarray(stripes.T if across else stripes).save(tmp_path / f"{name}.png")
    loaded = load(tmp_path)
    a, b, c = (loaded.features[loaded.names.index(name)] for name in "abc")
    assert a.shape == (512,)
    assert (a - b).norm() < (a - c).norm() / 2
