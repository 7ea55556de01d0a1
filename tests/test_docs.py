"""The manual: its links lead somewhere, its commands parse, and what needs only the demo bundles runs."""

import re
import runpy
import shlex
import shutil

import numpy as np
import pytest
from typer.core import TyperCommand

from radedge.phantoms import breast, ultrasound
from radedge.phantoms.dicom import write_cine, write_volume
from radedge.readers.labels import cells_of
from radedge_build.train.phantoms import write_ultrasound
from support.shared import ROOT

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"), key=lambda page: page.stem != "guide")]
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
    assert len(links) > 50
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
    calls = [call for page in MANUAL for call in commands(page)]
    for call in calls:
        status, _, messages = cli(*call)
        assert status == 0, f"radedge {shlex.join(call)}\n{messages}"
    assert len(parsed) == len(calls) > 30


def test_the_command_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs/write_commands.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "Run: make docs"


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in MANUAL) < 18000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """As the guide's first steps leave it, with fewer and thinner phantoms."""
    folder, random = tmp_path_factory.mktemp("manual"), np.random.default_rng(0)
    for name, bundle in (("gbc", "demo-ultrasound"), ("dbt", "demo-dbt")):
        shutil.copytree(ROOT / "engines" / bundle, folder / "engines" / name)
    write_ultrasound(folder / "scans", 60, 0)
    write_cine(folder / "radedge-demo/phantom-cine.dcm", [ultrasound.sweep(random, "malignant")[0][0]] * 31)
    slices, (lesion,) = breast.volume(random, ["cancer"], "L")
    for name in ("radedge-demo/phantom-volume.dcm", "archive/1.dcm"):
        write_volume(folder / name, slices[lesion.slice :][:2], "L", compressed=False)
    box = ",".join(map(str, cells_of(lesion.box).values()))
    tables = {
        "terms": ["path,terms", "scans/phantom-0-2.png,spiculation"],
        "archive/paths": ["PatientID,StudyUID,View,descriptive_path", "P,S,lcc,archive/1.dcm"],
        "archive/labels": ["StudyUID,View,Cancer", "S,lcc,1"],
        "archive/boxes": ["StudyUID,View,X,Y,Width,Height,Slice,VolumeSlices", f"S,lcc,{box},0,2"],
    }
    for name, rows in tables.items():
        (folder / f"{name}.csv").write_text("\n".join(rows))
    return folder


def test_the_examples_run(folder, cli, monkeypatch):
    """In the manual's order. Those that need a server, a checkpoint or minutes have tests of their own."""
    monkeypatch.chdir(folder)
    # The demo that stands in for the reader's bundle already has a lexicon.
    more = {"classify": ["--workers", "0"], "screen": ["--workers", "0"], "lexicon": ["--force"]}
    calls = [call for page in MANUAL for call in commands(page) if call[0] in (*more, "evaluate", "compare")]
    calls = [call for call in calls if not re.search("--scheduler|://|@", " ".join(call))]
    for call in calls:
        status, _, messages = cli(*call, *more.get(call[0], ()))
        assert status == 0, f"radedge {shlex.join(call)}\n{messages}"
    programs = [code for page in MANUAL for code in blocks(page, "python") if "triton" not in code]
    for code in programs:
        exec(code, {})
    assert len(calls) > 9
    assert len(programs) > 4
