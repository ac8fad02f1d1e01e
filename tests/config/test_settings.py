import subprocess
import sys

import pytest

import ticircuits as tic
from ticircuits.config import resolve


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
