"""A page, figure or table replaces only what we wrote there, as we wrote it."""

import numpy as np
import pytest

import ticircuits as tic
from ticircuits import files, viz


def test_our_file_is_replaced_until_the_user_changes_it(tmp_path):
    path = tmp_path / "new/page.html"
    files.write(path, "first")
    files.write(path, "second")
    path.write_text("second, with my notes")
    with pytest.raises(tic.RunFolderError, match="is kept"):
        files.write(path, "third")
    assert path.read_text() == "second, with my notes"
    files.write(path, "third", overwrite=True)
    files.write(path, "fourth")
    assert path.read_text() == "fourth"


def test_a_file_that_is_already_there_is_never_refused(tmp_path):
    (path := tmp_path / "copy.html").write_text("ours")
    with pytest.raises(tic.RunFolderError, match="no record"):
        files.write(path, "other")
    files.write(path, "ours")


def test_a_figure_is_saved_again_in_a_fresh_clone(tmp_path):
    figure = viz.plot(np.eye(2))
    (tmp_path / "clone.html").write_bytes(viz.save(figure, tmp_path / "eye.html").read_bytes())
    assert viz.save(figure, tmp_path / "clone.html").exists()


def test_a_file_stays_ours_if_its_replacement_is_interrupted(tmp_path, monkeypatch):
    path, write = tmp_path / "page.html", files.write_atomically
    files.write(path, "first")
    with monkeypatch.context() as patch:
        patch.setattr(files, "write_atomically", lambda p, text: p == path or write(p, text))
        files.write(path, "lost")
    files.write(path, "second")
    assert path.read_text() == "second"


def test_a_destination_is_checked_without_making_anything(tmp_path):
    (tmp_path / "file").touch()
    files.require_writable(tmp_path / "a/b/page.html")
    with pytest.raises(tic.RunFolderError, match="is a file, not a folder"):
        files.require_writable(tmp_path / "file/b/page.html")
    with pytest.raises(tic.RunFolderError, match="is a folder, not a file"):
        files.require_writable(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
