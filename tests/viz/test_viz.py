import numpy as np
import pytest
from helpers import browser, in_browser, quick

import ticircuits as tic
from ticircuits import circuits, viz

HOSTILE = "<b>x</b><img src=x onerror=oops()></script>"


def test_every_analysis_has_a_plot(icl):
    model, clean, evaluation = icl.model, icl.episodes(48, "adjacent"), tic.evaluate(icl, 8)
    corrupt, every = circuits.flip_links(clean), icl.episodes(84)
    tables = [
        *(
            evaluation.by_group(),
            evaluation.by_pair(),
            evaluation.by_distance(),
            evaluation.effects(),
        ),
        *(icl.history, icl.head_history, tic.reference.fit(icl)),
        *(
            circuits.patch(model, clean, corrupt, site, by)
            for site in ("z", "resid_pre")
            for by in ("role", "position", None)
        ),
        *(
            f(model, clean, corrupt)
            for f in (circuits.patch_together, circuits.patch_paths, circuits.attribution_agreement)
        ),
        *(
            f(model, clean)
            for f in (
                circuits.head_scores,
                circuits.ablate_each,
                circuits.shapley_values,
                circuits.attention,
            )
        ),
        *(
            f(model, every)
            for f in (
                circuits.direct_attribution,
                circuits.contributions,
                circuits.pca,
                circuits.probe,
            )
        ),
        *(f(model) for f in (circuits.qk_blocks, circuits.ov_blocks, circuits.composition_scores)),
        circuits.steer(model, every, circuits.find_direction(model, every)),
        quick().over_checkpoints(lambda run: tic.evaluate(run, 2).by_group()),
    ]
    for table in tables:
        figure = viz.plot(table)
        assert figure.data, table.attrs
        assert figure.layout.xaxis.title.text, table.attrs
        assert figure.layout.yaxis.title.text, table.attrs


def test_a_map_shows_the_tables_numbers_in_their_places(built):
    clean = built.episodes(24, "adjacent")
    table = circuits.patch(built.model, clean, circuits.flip_links(clean), "v")
    trace = viz.plot(table).data[0]
    row, column = np.unravel_index(np.argmax(trace.z), trace.z.shape)
    assert (trace.y[row], trace.x[column]) == ("L1H2", "matching label")
    assert trace.z.max() == table.normalised.max()


def test_saved_pages_work_offline_and_keep_users_text_as_text(built, tmp_path):
    clean = built.episodes(24, "adjacent").with_roles({HOSTILE: 3})
    figure = viz.plot(circuits.patch(built.model, clean, circuits.flip_links(clean)))
    patterns = circuits.attention(built.model, clean).rename(columns={"AB": HOSTILE})
    for name, drawing in (("figure", figure), ("view", viz.attention_view(patterns))):
        page = in_browser(viz.save(drawing, tmp_path / f"{name}.html"))
        assert "L1H2" in page
        assert "<img src=" not in page
        assert name == "view" or "&lt;b&gt;x&lt;/b&gt;" in page


@pytest.mark.parametrize(
    ("kind", "start"), [("png", b"\x89PNG"), ("svg", b"<svg"), ("pdf", b"%PDF")]
)
def test_static_export(icl, tmp_path, kind, start):
    browser()
    assert viz.save(viz.plot(icl.history), tmp_path / f"loss.{kind}").read_bytes().startswith(start)
