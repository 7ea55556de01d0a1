"""A pipeline from another package gets all that runs offer, and radedge knows nothing of it."""

import shutil

import pytest

from support.browser import Tab, chromium


@pytest.fixture
def notes(tmp_path):
    texts = {
        "a/1.txt": "A lump, and a lump.",
        "b/1.txt": "Clear.",
        "b/2.txt": " ",
        "c/1.txt": "Fine.",
        "c/x.bin": "?",
    }
    for name, text in texts.items():
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path / "in"


def test_it_gets_worker_processes_tables_and_a_worklist(toy, notes):
    assert toy(notes, workers=2) == 0, toy.messages
    assert "3 ok, 1 declined, 1 skipped, 0 failed" in toy.messages
    assert [row["count"] for row in toy.table("counts.csv")] == ["2", "0", "0"]
    assert [(row["study"], row["status"], row["label"]) for row in toy.table("inputs.csv")] == [
        ("a", "ok", "malignant"),
        ("b", "ok", "normal"),
        ("b", "declined", ""),
        ("c", "ok", "normal"),
        ("", "skipped", ""),
    ]
    with chromium() as browser:
        page = (tab := Tab(browser)).visit(toy.out / "report.html")
        assert page.inner_text("h1") == "Notes worklist"
        verdicts = ["malignant", "incomplete: normal", "normal", "skipped"]
        assert page.locator(".verdict").all_text_contents() == verdicts
        assert page.locator(".suspicion").first.inner_text() == "0.865"
        page.locator(".row").first.click()
        assert page.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 16
        assert tab.errors == []


def test_it_resumes_with_its_own_options(toy, notes):
    toy(notes, "--word", "Fine")
    (notes / "c" / "1.txt").write_text("Fine, Fine.")
    moved = shutil.move(notes, notes.with_name("moved"))
    (moved / "d.txt").write_text("Fine!")
    assert toy(moved) == 0
    assert toy.analysed == ["1.txt", "d.txt"]
    assert [row["count"] for row in toy.table("counts.csv")][-2:] == ["2", "1"]
    assert toy(moved, "--word", "lump") == 2
    assert "made with --word Fine" in toy.messages
