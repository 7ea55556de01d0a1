"""The manual: its links lead somewhere, its commands parse, and what needs only the demo bundles runs."""

import re
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image
from typer.core import TyperCommand

from radedge.phantoms import breast, ultrasound
from radedge.phantoms.dicom import write_cine, write_volume
from radedge.readers.labels import cells_of
from support.shared import ROOT

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def blocks(page, *languages):
    return [text for language, text in FENCE.findall(page.read_text()) if language in languages]


def commands(page):
    """The arguments of each call of radedge in its scripts and units, with optional parts given."""
    lines = "".join(blocks(page, "sh", "ini")).replace("\\\n", " ").splitlines()
    calls = (re.search(r"(?:^|bin/)radedge (.*)", line) for line in lines)
    return [shlex.split(re.sub(r"[][]", "", call[1]), comments=True) for call in calls if call]


def test_links_lead_somewhere():
    pages = [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "engines/README.md"]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))]
    for package in ("runtime", "build", "calibration", "benchmarks"):
        for source in (ROOT / package).rglob("*.py"):
            links += [
                (MANUAL[0], link) for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", source.read_text())
            ]
    assert len(links) > 100
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), f"{page.name}: {link}"
        assert not anchor or anchor in anchors(target), f"{page.name}: {link}"


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in prose(MANUAL[0]) for page in MANUAL[1:])


def test_every_command_parses(cli, monkeypatch):
    invoke, parsed = TyperCommand.invoke, []

    def only_delegate(command, context):
        return invoke(command, context) if context.ignore_unknown_options else parsed.append(command.name)

    monkeypatch.setattr(TyperCommand, "invoke", only_delegate)
    monkeypatch.setenv("RADEDGE_SOURCE", "/dev/video0")  # As in the service of the cart.
    calls = [call for page in MANUAL for call in commands(page)]
    for call in calls:
        status, _, messages = cli(*call)
        assert status == 0, f"radedge {shlex.join(call)}\n{messages}"
    assert len(parsed) == len(calls) > 30


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With the files that the examples name."""
    folder, random = tmp_path_factory.mktemp("manual"), np.random.default_rng(0)
    for name, bundle in (("gbc", "demo-ultrasound"), ("dbt", "demo-dbt")):
        shutil.copytree(ROOT / "engines" / bundle, folder / "engines" / name)
    scans = {label: ultrasound.sweep(random, label)[0][0] for label in ultrasound.LABELS}
    (folder / "scans").mkdir()
    for label, pixels in scans.items():
        Image.fromarray(pixels).save(folder / f"scans/{label}.png")
    write_cine(folder / "cine.dcm", list(scans.values()))
    slices, (lesion,) = breast.volume(random, ["cancer"], "L")
    for name in ("volume.dcm", "archive/1.dcm"):
        write_volume(folder / name, slices[lesion.slice :][:2], "L", compressed=False)
    Image.fromarray(slices[lesion.slice]).save(folder / "slice.png")
    box = ",".join(map(str, cells_of(lesion.box).values()))
    tables = {
        "labels": ["path,label", *(f"scans/{label}.png,{label}" for label in scans)],
        "terms": ["path,terms", "scans/malignant.png,spiculation"],
        "file-paths": ["PatientID,StudyUID,View,descriptive_path", "P,S,lcc,archive/1.dcm"],
        "volumes": ["StudyUID,View", "S,lcc"],
        "boxes": ["StudyUID,View,X,Y,Width,Height,Slice,VolumeSlices", f"S,lcc,{box},0,2"],
        "lesions": ["path,label,x,y,width,height", f"slice.png,cancer,{box}"],
    }
    for name, rows in tables.items():
        (folder / f"{name}.csv").write_text("\n".join(rows))
    return folder


def test_the_examples_run(folder, cli, monkeypatch):
    monkeypatch.chdir(folder)
    calls = [call for page in MANUAL for call in commands(page) if "--scheduler" not in call]
    ran = 0
    # In the order in which they need each other's results. A lexicon makes another bundle, so it is last.
    for name in ("classify", "screen", "evaluate", "python", "lexicon"):
        for call in (call for call in calls if call[0] == name):
            # The demo that stands in for the reader's bundle already has a lexicon.
            more = {"classify": ["--workers", "0"], "screen": ["--workers", "0"], "lexicon": ["--force"]}
            status, _, messages = cli(*call, *more.get(name, ()))
            assert status == 0, f"radedge {shlex.join(call)}\n{messages}"
            ran += 1
        for code in (code for page in MANUAL for code in blocks(page, name)):
            exec(code, {})
            ran += 1
    assert ran > 15
