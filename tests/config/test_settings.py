import re
import subprocess
import sys

import pytest
from helpers import ROOT

import ticircuits as tic
from ticircuits.config import REGIMES, resolve
from ticircuits.config.grid import plan


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_layer": 3}, "Did you mean 'n_layers'"),
        ({"n_items": 2}, "n_items=2"),
        ({"n_items": 27}, "n_items=27"),
        ({"n_items": 20}, "needs 77 tokens, but the model has 64"),
        ({"lr": "fast"}, "lr=fast"),
        ({"lr": "nan"}, "finite"),
        ({"seed": -1}, "seed=-1"),
        ({"d_head": 10**7}, "parameters; the limit"),
        ({"contexts": 10**7}, "activations; the limit"),
        ({"hold_out_query": True}, "max_distance"),
        ({"relations": "AB,BA"}, "both directions"),
        ({"relations": "AZ"}, "from A to G"),
        ({"paradigm": "exception", "n_items": 4}, "5 or more"),
        ({"link_only": True}, "linked_lists"),
    ],
)
def test_bad_settings_are_named(changes, message):
    with pytest.raises(tic.InputError, match=message):
        tic.preset("icl", **changes)


def test_values_may_be_text():
    config = tic.preset("icl", mlp="true", clip="none", lr="1e-4", relations="AB, B>C")
    assert (config.model.mlp, config.training.clip, config.training.lr) == (True, None, 1e-4)
    assert config.task.build().links == ((0, 1), (1, 2))


@pytest.mark.parametrize("name", tic.PRESETS)
def test_presets_survive_json(name):
    config = tic.preset(name)
    assert tic.Config.model_validate_json(config.model_dump_json()) == config


def test_paper_presets_follow_the_paper():
    for name, steps in (("iwl", 14_000), ("icl", 40_000), ("regression", -(-50_000 // 128))):
        config = tic.preset(f"{name}-paper")
        flat = config.flat()
        stated = {"n_layers": 2, "n_heads": 8, "n_positions": 64, "contexts": 128, "queries": 1}
        stated |= {"lr": 1e-3, "weight_decay": 1e-7, "clip": None, "steps": steps, "beta2": 0.999}
        assert {key: flat[key] for key in stated} == stated
        assert (config.d_model, config.n_tokens) == (1088, 25)


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_toml_as_editors_save_it(tmp_path, start, newline):
    lines = [b'preset = "iwl"', b'items = "pics"', b"seed = 4", b"[task]", b"n_items = 5"]
    (tmp_path / "E.TOML").write_bytes(start + newline.join(lines))
    experiment = resolve(tmp_path / "E.TOML", seed=9)
    assert experiment.config == tic.preset("iwl", n_items=5, seed=9)
    assert experiment.items == [tmp_path / "pics"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'preset = "icl"\nn_itmes = 5', "Did you mean 'n_items'"),
        (b'preset = "icl"\n[trainig]\nlr = 1', "Did you mean 'training'"),
        (b'preset = "icl"\nlr = 1\n[training]\nlr = 2', "twice"),
        (b'preset = "icl"\nitems = 3', "in quotes"),
        (b"steps = 5", "must name the preset"),
        (b"preset = icl", "line 1"),
        ('preset = "icl"'.encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_toml(tmp_path, content, message):
    (tmp_path / "e.toml").write_bytes(content)
    with pytest.raises(tic.InputError, match=message):
        resolve(tmp_path / "e.toml")


def test_the_command_line_starts_without_torch():
    code = "import sys, ticircuits.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("icl", {"y_noise": 5}),
        ("icl", {"x_rank": 3}),
        ("icl", {"n_classes": 3}),
        ("icl", {"in_weights_share": 0.1}),
        ("icl", {"ranking": "a,b,c"}),
        ("icl", {"queries": 13}),
        ("icl", {"max_distance": 2, "paradigm": "ring"}),
        ("icl", {"item_length": 2, "raw_items": True}),
        ("iwl", {"train_sizes": "4-6"}),
        ("iwl", {"far_share": 0.5}),
        ("regression", {"far_share": "all"}),
        ("regression-linear", {"position_scale": 2}),
    ],
    ids=str,
)
def test_a_setting_that_would_do_nothing_is_refused(name, changes, tmp_path):
    key, value = next(iter(changes.items()))
    rest = {other: changes[other] for other in changes if other != key}
    for attempt in (
        lambda: tic.preset(name, **changes),
        lambda: tic.train(name, **changes),
        lambda: tic.sweep(name, grid={key: [value]}, out=tmp_path, **rest),
    ):
        with pytest.raises(tic.InputError, match=f"{key}=.* would do nothing"):
            attempt()


def test_a_setting_for_several_recipes_goes_to_those_that_read_it():
    icl, regression = plan(["icl", "regression"], 1, {}, {"y_noise": 0.3})[0]
    assert icl.experiment.config == tic.preset("icl")
    assert regression.experiment.config.sampler.y_noise == 0.3
    with pytest.raises(tic.InputError, match="would do nothing"):
        plan(["icl", "iwl"], 1, {}, {"y_noise": 0.3})


@pytest.mark.parametrize("sizes", ["4-6", "6+4+5", "4, 5,6", range(4, 7), [6, 5, 4, 4]])
def test_sizes_as_people_write_them(sizes):
    assert tic.preset("icl", train_sizes=sizes).sampler.train_sizes == (4, 5, 6)


def test_only_the_table_of_regimes_knows_them_by_name():
    names = "|".join(REGIMES)
    branch = re.compile(rf"""regime\)? (==|!=|in|not in) \(?["']({names})["']""")
    assert [p.name for p in ROOT.glob("src/**/*.py") if branch.search(p.read_text("utf-8"))] == []
