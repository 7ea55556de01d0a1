"""Walking the paths that a user gave."""

import errno
import os
from pathlib import Path

import pytest

from radedge.readers import discover


@pytest.fixture(autouse=True)
def _tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("in/c", "in/a", "in/b/z", "in/b/y", "in/out/old", "other/x"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def names(*inputs, **options):
    return [found.path.as_posix() for found in discover(inputs, **options)]


def test_inputs_keep_their_order_and_folders_are_sorted():
    assert names("other", "in") == ["other/x", "in/a", "in/b/y", "in/b/z", "in/c", "in/out/old"]


def test_excluded_folders_are_not_walked():
    assert names("in", exclude=[Path("in/out").absolute(), "in/b"]) == ["in/a", "in/c"]
    assert names("in/b", "in/a", exclude=["in"]) == ["in/b/y", "in/b/z", "in/a"]


def test_links_are_followed_once():
    Path("other/loop").symlink_to(".")
    Path("other/more").symlink_to("../in/b")
    Path("other/y").symlink_to("x")
    assert names("other", "in/b", "other/") == ["other/more/y", "other/more/z", "other/x"]


def test_a_named_file_is_named_even_if_first_met_in_a_folder():
    assert [found.named for found in discover(["in/b", "in/b/z"])] == [False, True]


def test_what_cannot_be_read_is_left_for_read_to_refuse():
    os.mkfifo("other/pipe")
    Path("other/self").symlink_to("self")
    assert names("other", "missing") == ["other/pipe", "other/self", "other/x", "missing"]


def test_an_unreadable_folder_is_reported_and_the_rest_walked(monkeypatch):
    iterdir = Path.iterdir

    def guarded(path):  # permissions do not stop root
        if path.name == "b":
            raise PermissionError(errno.EACCES, "Permission denied")
        return iterdir(path)

    monkeypatch.setattr(Path, "iterdir", guarded)
    errors = {found.path.name: found.error for found in discover(["in"])}
    assert "in/b: cannot be read (Permission denied)" in str(errors.pop("b"))
    assert errors == {"a": None, "c": None, "old": None}
