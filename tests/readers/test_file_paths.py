"""Matching files to the rows of a file-paths table."""

import csv
from dataclasses import replace
from pathlib import Path

import pytest

from radedge.errors import InputError, UsageError
from radedge.readers import FilePaths, as_volume, discover_volumes
from support.shared import shared
from support.volumes import breast, write_volume

ROOT = "Breast-Cancer-Screening-DBT"
TABLE = f"""PatientID,StudyUID,View,descriptive_path,classic_path
P1,S1,rmlo1,{ROOT}/P1/01-01-2000-S1-MAMMO-568/205.000000-320/1-1.dcm,{ROOT}/P1/1.2.568/1.2.320/1-1.dcm
P1,S1,lcc,{ROOT}/P1/01-01-2000-S1-MAMMO-568/206.000000-910/1-1.dcm,{ROOT}/P1/1.2.568/1.2.910/1-1.dcm
"""
VOLUME = as_volume(breast(1))


@pytest.fixture(autouse=True)
def _work_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(text=TABLE):
    Path("paths.csv").write_text(text)
    return FilePaths.read("paths.csv")


def short(*rows):
    return table("\n".join(["PatientID,StudyUID,View,classic_path", *rows]))


def view(paths, source):
    return paths.apply(replace(VOLUME, source=source)).identity.view


@pytest.mark.parametrize(
    "source",
    [
        f"/data/manifest-1/{ROOT}/P1/01-01-2000-S1-MAMMO-568/205.000000-320/1-1.dcm",
        f"{ROOT}/P1/01-01-2000-S1-MAMMO-568/205.000000-NA-320/1-1.dcm",
        rf"D:\{ROOT}\P1\1.2.568\1.2.320\1-1.dcm",
        "renamed/P1/1.2.568/other/../1.2.320/1-1.dcm",
        "1.2.320/1-1.dcm",
    ],
)
def test_a_row_overrides_the_header(source):
    volume = table().apply(replace(VOLUME, source=source, laterality="L"))
    assert (volume.identity, volume.laterality, volume.notes) == (("P1", "S1", "rmlo1"), "R", ())


def test_relative_paths_and_links(monkeypatch):
    paths = table()
    for name in ("1.2.320", "1.2.910"):
        Path(name).mkdir()
    Path("link").symlink_to("1.2.320/1-1.dcm")
    Path("1.2.910/1-1.dcm").symlink_to("../blob")
    assert view(paths, "link") == "rmlo1"
    monkeypatch.chdir("1.2.910")
    assert view(paths, "1-1.dcm") == "lcc"


def test_short_paths_match_whole_names_and_the_longest_wins():
    paths = short("A,S,LCC,v.dcm", r"B,S,rcc,.\b\v.dcm", "C,S,rmlo,p1/study/cc/1.dcm")
    sources = ["a/v.dcm", "b/v.dcm", "ab/v.dcm", "av.dcm", "p2/study/cc/1.dcm"]
    assert [view(paths, source) for source in sources] == ["lcc", "rcc", "lcc", "", ""]


def test_unlisted_and_ambiguous_files():
    paths = short("A,S,rcc,a.dcm", "A,S,rcc,a.dcm", "B,S,rcc,b.dcm", "C,S,rcc,b.dcm")
    names = [write_volume(Path(name), breast(2)) for name in ("a.dcm", "b.dcm", "c.dcm")]
    listed, ambiguous, unlisted = discover_volumes(names, table=paths)
    assert listed.identity == ("A", "S", "rcc")
    assert ambiguous.status == "failed"
    assert "B/S/rcc and C/S/rcc" in ambiguous.reason
    assert (unlisted.identity.view, unlisted.laterality) == ("lcc", "L")
    assert "not in the file-paths table" in unlisted.notes[0]
    assert paths.apply(VOLUME).notes == unlisted.notes
    with pytest.raises(InputError, match="matches 2 rows"):
        view(paths, "b.dcm")


def test_unusable_tables():
    with pytest.raises(UsageError, match=r"line 2: View is 'cc'; it names no side"):
        short("A,S,cc,a.dcm")
    with pytest.raises(UsageError, match="descriptive_path or classic_path"):
        table("PatientID,StudyUID,View\nA,S,lcc\n")


@pytest.mark.parametrize("split", ["train", "validation"])
def test_every_row_of_the_real_tables_finds_itself(split):
    path = shared(f"data/bcs-dbt/BCS-DBT file-paths-{split}-v2.csv")
    paths = FilePaths.read(path)
    for row in csv.DictReader(path.read_text().splitlines()):
        for source in (row["classic_path"], row["descriptive_path"].replace(".000000-", ".000000-NA-")):
            identity = paths.apply(replace(VOLUME, source=source)).identity
            assert identity == (row["PatientID"], row["StudyUID"], row["View"])
