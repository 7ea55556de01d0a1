import io
import itertools
import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from radedge.core.results import gravities
from radedge.outputs.worklist import write_worklist
from support.browser import Tab, chromium

DBT, ULTRASOUND = ("benign", "cancer"), ("normal", "benign", "malignant")


def run_of(command, classes=None, **changes):
    return {
        "command": command,
        "bundle": {"name": "small", "hash": "ab" * 32},
        "device": "cpu",
        "engine": "openvino",
        "precision": "fp32",
        "gate": "reference",
        "settings": {"classes": classes or (DBT if command == "screen" else ULTRASOUND)},
        "complete": True,
        **changes,
    }


def answer(logits, classes):
    shares = np.exp(np.subtract(logits, max(logits)))
    probabilities = dict(zip(classes, (shares / shares.sum()).tolist(), strict=True))
    return {"label": classes[np.argmax(logits)], "probabilities": probabilities}


def finding(odds, score):
    prototypes = [{"id": n, "class": "cancer", "similarity": 9.0 - n, "weight": -0.5} for n in range(9)]
    place = {"box": [1, 2, 30, 40], "slice": 4, "slice_range": [3, 7], "score": score}
    return {**place, "logits": [0, odds], **answer([0, odds], DBT), "prototypes": prototypes}


def volume(source, *findings, **more):
    line = {"source": source, "status": "ok", "slices": 22, "truncated": False, "notes": []}
    return {**line, "findings": list(findings), "study": source, "view": "lcc", **more}


def frame(source, logits, number=0, classes=ULTRASOUND, term=None, **more):
    line = {"source": source, "status": "ok", "frame": number, "roi": {"box": [1, 2, 30, 40]}, "notes": []}
    words = [{"id": 0, "weight": 0.25, "lexicon": term}, {"id": 7, "weight": 0.125, "lexicon": None}]
    return {**line, "logits": {"fusion": logits}, **answer(logits, classes), "words": words, **more}


def fault(source, status, reason, **more):
    return {"source": source, "status": status, "reason": f"{source}: {reason}", **more}


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        yield Tab(browser)


@pytest.fixture
def show(tab, tmp_path):
    """Opens a worklist. Whatever the test then does, the page must stay quiet and inside its folder."""

    def visit(run, lines):
        with (tmp_path / "report.html").open("wb") as file:
            write_worklist(file, run, iter(lines))
        return tab.visit(tmp_path / "report.html")

    yield visit
    assert tab.errors == []
    assert all(url.startswith(tmp_path.as_uri() + "/") for url in tab.requests)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def opened(page, index=0):
    row = page.locator(".row").nth(index)
    row.locator("summary").press("Enter")
    row.locator(".inputs").wait_for()
    return row


ARCHIVE = [
    fault("x/cut.dcm", "failed", "the pixel data is truncated"),
    volume("clear.dcm", study="clear"),
    volume("a-lcc.dcm", finding(-5, 0.9), study="a"),
    volume("faint.dcm", finding(9, 0.2), study="faint", view="rcc"),
    fault("copy.dcm", "skipped", "it is a copy", duplicate_of="faint.dcm"),
    volume("benign.dcm", finding(-1, 0.99), study="benign", view="rcc-2"),
    fault("notes.txt", "skipped", "this is a text file"),
    volume("a-rcc.dcm", finding(-5, 0.95), finding(3, 0.8), study="a", view="rcc"),
]


def test_studies_are_sorted_by_the_probability_of_cancer_times_the_score(show):
    page = show(run_of("screen"), ARCHIVE)
    assert texts(page, ".name") == ["a", "benign", "faint", "clear", "x/cut.dcm", "notes.txt", "copy.dcm"]
    assert texts(page, ".suspicion") == ["0.762", "0.266", "0.200", "0", *["no result"] * 3]
    verdicts = ["cancer", "benign", "cancer", "no findings", "failed", "skipped", "duplicate"]
    assert texts(page, ".verdict") == verdicts
    assert "probability of cancer × its detection score" in page.inner_text("#definition")
    assert texts(page, ".banner") == []


def test_saturated_probabilities_keep_their_order(show):
    odds = [50, -900, 900, -50, 60, -800]
    expected = [str(each) for each in sorted(odds, reverse=True)]
    page = show(run_of("classify"), [frame(str(each), [0, 0, each]) for each in odds])
    assert texts(page, ".name") == expected
    page = show(run_of("screen"), [*(volume(str(each), finding(each, 0.5)) for each in odds), volume("none")])
    assert texts(page, ".name") == [*expected, "none"]


def test_filters(show):
    page = show(run_of("screen"), ARCHIVE)
    page.fill("#search", "A-LCC")
    assert texts(page, ".name") == ["a"]
    assert page.inner_text("#range") == "Rows 1 to 1 of 1 (6 filtered out)"
    page.fill("#search", "truncated")
    page.press("#search", "Enter")
    assert texts(page, ".name") == ["x/cut.dcm"]
    page.press("#clear", "Enter")
    page.select_option("#show", label="cancer (2)")
    assert texts(page, ".name") == ["a", "faint"]
    page.select_option("#show", "")
    page.select_option("#view", label="rcc")
    assert texts(page, ".name") == ["a", "benign", "faint"]
    page.fill("#least", "0.25")
    assert texts(page, ".name") == ["a", "benign"]
    page.select_option("#view", label="lcc")
    assert page.inner_text("#range") == "No rows (7 filtered out)"


def test_failures_skips_and_duplicates_are_one_click_away(show):
    page = show(run_of("screen"), ARCHIVE)
    counts = ["8 inputs", "5 done", "0 done in part", "1 failed", "0 declined", "1 skipped", "1 duplicates"]
    assert texts(page, "#counts button") == counts
    page.fill("#least", "0.5")
    for status, reason in [("failed", "the pixel data is truncated"), ("skipped", "this is a text file")]:
        page.click(f"#counts [value={status}]")
        assert texts(page, ".reason") == [reason]
    page.click("#counts [value=duplicate]")
    opened(page).get_by_text("Find the original").click()
    assert texts(page, ".name") == ["faint", "copy.dcm"]


def test_a_study_opens_to_its_findings_and_only_then_loads_pictures(show, tab, tmp_path):
    names = ["pictures/weak.png", "pictures/a #1?%41é\udcff.png"]
    (tmp_path / "pictures").mkdir()
    for width, name in enumerate(names, 16):
        Image.new("L", (width, 9)).save(tmp_path / name)
    more = {"pictures": names, "notes": ["slice 3 is blank"], "region": [0, 8, 500, 600]}
    page = show(run_of("screen"), [volume("v", finding(-5, 0.95), finding(3, 0.8), **more)])
    assert len(tab.requests) == 1
    row = opened(page)
    assert texts(row, "h3 .chip") == ["cancer", "benign"]
    assert texts(row.locator(".card").first, "td")[:3] == ["8", "cancer", "1.00 × -0.50 = -0.50"]
    assert row.locator("td").count() == 2 * 4 * 3
    for text in ("slice 3 is blank", "searched within 0, 8, 500, 600", "Slice 5, seen on 4 to 7"):
        assert text in row.inner_text()
    image = row.locator("img").first
    assert image.get_attribute("loading") == "lazy"
    assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") == 17


def test_a_missing_picture_is_named(show, tab):
    page = show(run_of("classify"), [frame("a", [0, 0, 1], picture="pictures/gone.png")])
    opened(page).get_by_text("The picture is missing: ./pictures/gone.png").wait_for()
    tab.errors[:] = [error for error in tab.errors if "ERR_FILE_NOT_FOUND" not in error]


def test_a_cine_shows_its_most_suspicious_frame_and_its_gravest_label(show):
    lines = [frame("cine", [0, 9, -9], study="s"), frame("cine", [5, 0, 1], 1, term="thick wall", study="s")]
    page = show(run_of("classify"), [*lines, frame("still", [9, 0, 0], study="s")])
    assert texts(page, ".verdict") == ["benign"]
    assert "2 files · 3 frames: 1 benign, 2 normal" in page.inner_text("summary")
    row = opened(page)
    assert "Frame 2, which decides" in row.inner_text()
    assert texts(row, "td")[:3] == ["0", "0.25", "thick wall"]
    assert row.locator("img").count() == 0


def test_what_failed_in_part_never_looks_normal(show):
    normal = [9, 0, 0]
    lines = [
        frame("cine", normal),
        *(fault("cine", "failed", "it is corrupt", frame=number) for number in range(1, 6)),
        fault("cine", "skipped", "it is blank", frame=6),
        frame("crashed", normal),
        fault("crashed", "failed", "the decoder crashed"),
        frame("sibling", normal, study="s"),
        fault("broken", "failed", "it is damaged", study="s"),
        frame("whole", normal),
        fault("lost", "skipped", "it is blank", frame=0),
        fault("lost", "failed", "it is corrupt", frame=1),
        frame("grave", [0, 0, 9]),
        fault("grave", "failed", "it is corrupt", frame=1),
    ]
    page = show(run_of("classify"), lines)
    assert texts(page, ".verdict") == ["malignant", *["incomplete: normal"] * 3, "normal", "failed"]
    caveats = [
        "1 of 2 frames failed",
        "5 of 7 frames failed",
        "failed in part",
        "1 failed",
        "a file beside it failed",
    ]
    assert texts(page, "summary > :last-child .broken") == caveats
    cine = opened(page, 1).inner_text()
    for text in ("Frame 2 failed: it is corrupt", "Frame 7 skipped: it is blank", "2 more frames"):
        assert text in cine
    assert "The file failed: the decoder crashed" in opened(page, 2).inner_text()
    page.select_option("#show", "verdict normal")
    assert texts(page, ".name") == ["whole"]
    page.select_option("#show", "incomplete")
    assert texts(page, ".name") == ["grave", "cine", "crashed"]


@pytest.mark.parametrize("status", ["declined", "pending"])
def test_a_study_with_a_file_that_has_no_verdict_never_looks_clear(show, status):
    lines = [
        volume("a/lcc", study="a"),
        fault("a/rcc", status, "it is unlike the others", study="a"),
        fault("b/rcc", status, "it is unlike the others", study="b"),
    ]
    page = show(run_of("screen"), lines)
    assert texts(page, ".verdict") == ["incomplete: no findings", status]
    assert f"1 {status}" in page.inner_text("summary")
    assert page.text_content(f"#counts [value={status}]") == f"2 {status}"
    assert "it is unlike the others" in opened(page).inner_text()


def test_a_clip_with_declined_frames_says_how_many(show):
    page = show(run_of("classify"), [frame("c", [9, 0, 0]), fault("c", "declined", "it is a menu", frame=1)])
    assert texts(page, ".verdict") == ["incomplete: normal"]
    assert texts(page, "summary > :last-child .chip") == ["1 of 2 frames declined"]


def test_a_reason_does_not_give_its_frame_a_second_number():
    lines = [frame("c", [9, 0, 0]), fault("c", "failed", "frame 1: it is cut", frame=1)]
    write_worklist(file := io.BytesIO(), run_of("classify"), lines)
    assert b'["failed",1,"it is cut"]' in file.getvalue()


def test_a_study_says_that_a_file_beside_it_failed_before_its_study_was_known(show):
    studies = {"flat/a": "a", "flat/b": "b", "p/c/lcc/1": "c", "p/d/lcc/1": "d", "flat/e/1": "e"}
    damaged = "flat/x", "flat/y", "p/c/rcc/1", "p/other/lcc/1"
    lines = [
        *(volume(source, study=study) for source, study in studies.items()),
        *(fault(source, "failed", "the DICOM header is corrupt") for source in damaged),
        fault("p/d/lcc/notes.txt", "skipped", "this is a text file"),
    ]
    page = show(run_of("screen"), lines)
    assert texts(page, ".verdict")[:5] == [*["incomplete: no findings"] * 3, *["no findings"] * 2]
    chips = [*["2 files beside it failed"] * 2, "a file beside it failed"]
    assert texts(page, "summary > :last-child .chip") == chips


def test_a_partial_search_says_so(show):
    many = [finding(-9 + index / 10, 0.5) for index in range(25)]
    page = show(run_of("screen"), [volume("a", *many, truncated=True), volume("b", stride=2, searched=11)])
    assert texts(page, ".verdict") == ["incomplete: benign", "no findings"]
    assert texts(page, "summary > :last-child .chip") == ["findings truncated", "not every slice searched"]
    assert "Not every slice was searched in 1 volume" in page.inner_text(".banner")
    assert "15 less suspicious findings not shown" in opened(page).inner_text()
    assert "11 of 22 slices searched" in opened(page, 1).inner_text()


@pytest.mark.parametrize(("gate", "words"), [("failed", "failed its gate"), ("not run", "has not passed")])
def test_banners_of_an_empty_run(show, gate, words):
    run = run_of("screen", complete=False, precision="int8", gate=gate, notice="Not for\ndiagnosis.")
    page = show(run, [])
    unfinished, ungated, notice = page.locator(".banner").all_inner_texts()
    assert "incomplete" in unfinished
    assert f"int8 variant {words}" in ungated
    assert notice == "Not for diagnosis."
    assert page.inner_text("#range") == "No rows"


HOSTILE = {
    "<!--<script>": None,
    "</script><script>window.hit=1</script>": None,
    "<img src=x onerror=window.hit=1>": None,
    "\"'`&amp;$script ${style}\\": None,
    "__proto__": None,
    "a\0\x1b[31m\r\n\u2028": r"a\x00\x1b[31m\x0d\x0a\u2028",
    "\u202egnp.exe": r"\u202egnp.exe",
    "caf\udce9\ud800": r"caf\xe9\ud800",
    "W" * 5000: None,
}


@pytest.mark.parametrize("command", ["screen", "classify"])
def test_hostile_text_stays_text(show, command):
    everything = "".join(HOSTILE)
    classes = (everything, "cancer")
    lines = []
    for index, text in enumerate(HOSTILE):
        names = {"study": text, "notes": [text]}
        lines += [
            volume(f"{text}.dcm", finding(-index, 0.5), view=text, **names)
            if command == "screen"
            else frame(f"{text}.dcm", [0, -index], classes=classes, term=text, **names),
            fault(text, "skipped", text, duplicate_of=text),
        ]
    bundle = {"name": everything, "hash": everything}
    page = show(run_of(command, classes, notice=everything, bundle=bundle), lines)
    page.evaluate("document.querySelectorAll('.row').forEach(row => row.open = true)")
    page.locator(".inputs").nth(len(lines) - 1).wait_for()
    shown = [escaped or text for text, escaped in HOSTILE.items()]
    assert texts(page, ".name")[: len(shown)] == shown
    assert texts(page, "bdi") == [f"{text}.dcm" for text in shown] + shown
    assert page.evaluate("[window.hit, document.scripts.length, document.images.length]") == [None, 3, 0]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert all(character.isprintable() for character in set(page.inner_text("main")) - set("\n\t"))


def test_the_policy_runs_no_other_script(show, tab):
    page = show(run_of("screen"), [])
    with page.expect_console_message(lambda message: "Content Security Policy" in message.text):
        page.evaluate(
            "document.body.append(Object.assign(document.createElement('script'), {text: 'window.hit=1'}))"
        )
    assert page.evaluate("window.hit") is None
    tab.errors.clear()


def test_twenty_thousand_rows_are_paged(show, tmp_path):
    sure = finding(9, 1)
    lines = (volume(f"v{n:05d}", {**sure, "score": (n + 1) / 20_000}) for n in range(20_000))
    page = show(run_of("screen"), itertools.chain(lines, [fault("cut", "failed", "it is cut")]))
    assert (tmp_path / "report.html").stat().st_size < 6e6
    assert texts(page, ".name") == [f"v{n}" for n in range(19_999, 19_899, -1)]
    assert page.locator("*").count() < 1500
    page.press("#next", "Enter")
    assert page.inner_text("#range") == "Rows 101 to 200 of 20,001"
    page.fill("#page", "999")
    page.press("#page", "Enter")
    assert texts(page, ".name") == ["cut"]
    page.fill("#search", "v0001")
    assert texts(page, ".name") == [f"v{n:05d}" for n in range(19, 9, -1)]


def test_a_large_study_opens_in_parts_with_what_was_searched_for_first(show):
    page = show(run_of("classify"), [frame(f"f{n:02d}", [0, 0, -n], study="s") for n in range(30)])
    page.fill("#search", "f29")
    row = opened(page)
    assert texts(row, "bdi") == ["f29", *(f"f{n:02d}" for n in range(19))]
    row.get_by_text("Show more (10 left)").press("Enter")
    assert row.locator("bdi").count() == 30


@pytest.mark.parametrize(
    ("command", "bundle"), [("classify", "demo-ultrasound"), ("screen", "demo-dbt")], ids=["us", "dbt"]
)
def test_the_lines_of_a_real_run(show, cli, tmp_path, tmp_path_factory, command, bundle):
    from numpy.random import default_rng

    from radedge.phantoms import breast, ultrasound

    source = tmp_path_factory.mktemp("inputs") / "in.png"
    if command == "screen":
        slices, (lesion,) = breast.volume(default_rng(0), ["cancer"], "L")
        pixels = slices[lesion.slice]
    else:
        ((pixels, _),) = ultrasound.sweep(default_rng(0), "benign")
    Image.fromarray(pixels).save(source)
    assert cli(command, bundle, source, "-o", tmp_path, "--precision", "fp32")[0] == 0
    lines = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    page = show(json.loads((tmp_path / "run.json").read_text()), lines)
    row = opened(page)
    assert row.locator("img").first.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
    assert "undefined" not in page.inner_text("main")
    assert "not diagnosis" in page.inner_text(".banner")


@pytest.mark.parametrize(
    ("classes", "levels"),
    [(ULTRASOUND, [0, 1, 2]), (DBT, [1, 2]), (("stone", "Normal", "polyp"), [2, 0, 2]), (("a", "b"), [1, 2])],
)
def test_gravity_follows_suspicion(classes, levels):
    assert list(gravities(classes)) == levels


class Counting(io.RawIOBase):
    size = 0

    def write(self, data):
        self.size += len(data)


@pytest.mark.parametrize("cine", [True, False])
def test_memory_is_flat(cine):
    model = frame("", [0, 0, 1])

    def lines(count):
        for n in range(count):
            source = "cine" if cine else f"file{n}"
            yield {**model, "source": source, "frame": n, "notes": [f"note {n}"]}
            yield fault(source, "failed", f"frame {n + 1} is corrupt", frame=n + 1)

    peaks, sizes = [], []
    for count in (20, 1000):
        file = Counting()
        tracemalloc.start()
        write_worklist(file, run_of("classify"), lines(count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        sizes.append(file.size)
    assert peaks[1] < peaks[0] + 50_000
    assert not cine or sizes[1] < sizes[0] + 100
