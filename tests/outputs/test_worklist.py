"""The worklist's rows, counts and filters. test_review.py has the reader's pictures and marks."""

import io
import itertools
import tracemalloc
import unicodedata

import pytest
from PIL import Image

from radedge.core.classes import gravities
from radedge.core.decision import OVERRULES
from radedge.outputs.drawing import view_name
from radedge.outputs.worklist import write_worklist
from support.worklists import DBT, ULTRASOUND, closed, fault, finding, frame, opened, run_of, texts, volume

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
    assert texts(page, ".name") == ["a", "benign", "faint", "clear", "x/cut.dcm", "copy.dcm", "notes.txt"]
    assert texts(page, ".suspicion") == ["0.762", "0.266", "0.200", "0", *["no result"] * 3]
    verdicts = ["cancer", "benign", "cancer", "no findings", "failed", "skipped", "skipped"]
    assert texts(page, ".verdict") == verdicts
    assert "probability of cancer × its detection score" in page.inner_text("#definition")
    assert texts(page, "#banners p") == []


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
    page.select_option("#show", label="cancer")
    assert texts(page, ".name") == ["a", "faint"]
    page.select_option("#show", "")
    page.select_option("#view", label="Right CC")
    assert texts(page, ".name") == ["a", "benign", "faint"]
    page.fill("#least", "0.25")
    assert texts(page, ".name") == ["a", "benign"]
    page.select_option("#view", label="Left CC")
    assert page.inner_text("#range") == "No rows (7 filtered out)"


def test_failures_skips_and_duplicates_are_one_click_away(show):
    page = show(run_of("screen"), ARCHIVE)
    assert texts(page, "#counts button") == ["8 inputs", "5 done", "1 failed", "2 skipped"]
    page.fill("#least", "0.5")
    page.click("#counts [value=failed]")
    assert texts(page, ".content") == ["the pixel data is truncated"]
    page.click("#counts [value=skipped]")
    assert texts(page, ".content") == ["it is a copy", "this is a text file"]
    opened(page).get_by_text("Find the original").click()
    assert page.inner_text(".file") == "faint.dcm"


def test_what_is_shown_can_be_found(show):
    files = {"4": {"name": "IM77.dcm", "instance": 31}}
    lines = [
        volume("s/IM1.dcm", finding(30, 0.92951), study="near", slice_files=files, patient="DBT-P7"),
        volume(unicodedata.normalize("NFD", "Müller.dcm"), study="accent", view="unknown", laterality="R"),
        volume("l", study="part", spacing=[0.5, 0.25], findings=[finding(-9, 0.5)]),
        fault("r", "declined", "it is unlike the others", study="part"),
    ]
    page = show(run_of("screen"), lines)
    searches = {
        "near": ("cancer", "0.930", "dbt-p7", "s/im77.dcm", "Instance Number 31"),
        "accent": ("no findings", "MÜLLER", "muller", "right"),
        "part": ("incomplete: benign", "1 declined", "7 × 19 mm"),
    }
    for study, words in searches.items():
        for word in words:
            page.fill("#search", word)
            assert texts(page, ".name") == [study], word
    page.fill("#search", "")
    for least in ("0.930", "0,5", ",93", "93 %"):
        page.fill("#least", least)
        assert texts(page, ".name") == ["near"], least
    page.fill("#least", "93")
    assert "least suspicion is ignored" in page.inner_text("#range")


def test_a_view_and_a_verdict_are_those_of_one_volume(show):
    page = show(run_of("screen"), ARCHIVE)
    page.select_option("#view", label="Left CC")
    page.select_option("#show", label="cancer")
    assert texts(page, ".name") == []
    page.select_option("#show", label="benign")
    assert texts(page, ".name") == ["a"]
    assert opened(page).locator(".file").inner_text() == "a-lcc.dcm"


@pytest.mark.parametrize(
    ("view", "side", "name"),
    [("rcc", "R", "Right CC"), ("lmlo-2", "", "Left MLO (2)"), ("unknown-2", "L", "Left"), ("", None, "")],
)
def test_views_are_named_as_radiologists_name_them(view, side, name):
    assert view_name(view, side) == name


def test_reload_and_back_keep_the_readers_place(show):
    page = show(run_of("screen"), [volume(f"v{n:03d}", finding(9, 1 - n / 999)) for n in range(300)])
    page.fill("#search", "v")
    page.click("#next")
    opened(page, 99)
    for _ in range(3):
        page.keyboard.press("ArrowRight")
    page.reload()
    assert page.inner_text("#study bdi") == "v200"
    assert page.inner_text("h2") == "Left CC · Whole view"
    page.go_back()
    page.wait_for_selector("#list")
    assert page.locator(".row:focus .name").inner_text() == "v200"
    page.reload()
    assert page.input_value("#search") == "v"
    assert page.inner_text("#range") == "Rows 201 to 300 of 300"
    assert page.locator(".row:focus .name").inner_text() == "v200"


def test_a_study_of_an_earlier_release_opens_to_its_findings_and_only_then_loads_pictures(
    show, tab, tmp_path
):
    names = ["pictures/weak.png", "pictures/a #1?%41é\udcff.png"]
    (tmp_path / "pictures").mkdir()
    for width, name in enumerate(names, 16):
        Image.new("L", (width, 9)).save(tmp_path / name)
    more = {"pictures": names, "notes": ["slice 3 is blank"], "region": [0, 8, 500, 600]}
    page = show(run_of("screen", id=None), [volume("v", finding(-5, 0.95), finding(3, 0.8), **more)])
    assert len(tab.requests) == 1
    reader = opened(page)
    assert texts(reader, ".item .chip") == ["cancer", "benign", "cancer"]
    assert texts(reader, "td")[:2] == ["8 (cancer)", "1.00 × -0.50 = -0.50"]
    for text in (
        "Left CC · Finding 2",
        "slice 3 is blank",
        "Slice 5 · seen on 4 to 7",
        "x 1 to 30, y 2 to 40",
    ):
        assert text in reader.text_content()
    assert reader.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 17
    reader.get_by_text("Whole view").click()
    assert "Searched within x 0 to 500, y 8 to 600" in reader.text_content()


def test_a_missing_picture_is_named(show, tab):
    page = show(run_of("classify"), [frame("a", [0, 0, 1], picture="pictures/gone.png")])
    opened(page).get_by_text("The picture is missing: ./pictures/gone.png").wait_for()
    tab.errors[:] = [error for error in tab.errors if "ERR_FILE_NOT_FOUND" not in error]


def test_signs_are_the_weighty_terms_of_the_class_that_the_words_explain(show):
    weights = [(0.3, "smooth"), (0.2, "shadow / irregular"), (0.2, "irregular"), (0.05, "regular")]
    words = [{"id": n, "weight": weight, "lexicon": term} for n, (weight, term) in enumerate(weights)]
    notes = [f"{OVERRULES} {name}." for name in ("normal", "benign")]
    lines = [
        frame("cine", [1, 0, 0], label="malignant", notes=notes[:1]),
        frame("cine", [0, 2, 1], 1, label="malignant", notes=notes[1:], words=words, decides=True),
    ]
    facts = opened(show(run_of("classify"), lines)).locator("#facts").inner_text()
    assert "Signs behind the model's benign, strongest first: irregular; smooth; shadow\n" in facts
    assert [note for note in notes if note in facts] == notes[1:]


def test_a_cine_shows_its_most_suspicious_frame_and_its_gravest_label(show):
    lines = [frame("cine", [0, 9, -9], study="s"), frame("cine", [5, 0, 1], 1, term="thick wall", study="s")]
    page = show(run_of("classify"), [*lines, frame("still", [9, 0, 0], study="s")])
    assert texts(page, ".verdict") == ["benign"]
    assert "2 files · 3 frames: 1 benign, 2 normal" in page.inner_text(".row")
    row = opened(page)
    assert "Frame 2 decides" in row.inner_text()
    assert "Signs behind it, strongest first: thick wall" in row.inner_text()
    assert "0.25" not in row.inner_text()
    assert texts(row, "td")[:3] == ["thick wall", "0", "0.25"]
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
    assert texts(page, ".content .broken") == caveats
    cine = opened(page, 1).inner_text()
    for text in ("Frame 2 failed: it is corrupt", "Frame 7 skipped: it is blank", "2 more frames"):
        assert text in cine
    assert "The file failed: the decoder crashed" in opened(page, 2).inner_text()
    closed(page)
    page.select_option("#show", "verdict normal")
    assert texts(page, ".name") == ["whole"]
    page.select_option("#show", "partial")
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
    assert f"1 {status}" in page.inner_text(".row")
    assert page.text_content(f"#counts [value={status}]") == f"2 {status}"
    opened(page).locator(".item").last.click()
    assert "it is unlike the others" in page.inner_text("#facts")


def test_a_clip_with_declined_frames_says_how_many(show):
    page = show(run_of("classify"), [frame("c", [9, 0, 0]), fault("c", "declined", "it is a menu", frame=1)])
    assert texts(page, ".verdict") == ["incomplete: normal"]
    assert texts(page, ".content .chip") == ["1 of 2 frames declined"]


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
    assert texts(page, ".content .chip") == chips


def test_a_partial_search_says_so(show):
    many = [finding(-9 + index / 10, 0.5) for index in range(40)]
    page = show(run_of("screen"), [volume("a", *many, truncated=True), volume("b", stride=2, searched=11)])
    assert texts(page, ".verdict") == ["incomplete: benign", "no findings"]
    assert texts(page, ".content .chip") == ["findings truncated", "not every slice searched"]
    assert "Not every slice was searched in 1 volume" in page.inner_text("#banners")
    assert opened(page).locator(".item").count() == len(many) + 1
    assert "11 of 22 slices searched" in opened(page, 1).inner_text()


@pytest.mark.parametrize(("gate", "words"), [("failed", "DID NOT AGREE"), ("not run", "NOT CHECKED")])
def test_banners_of_an_empty_run(show, gate, words):
    run = run_of("screen", complete=False, precision="int8", gate=gate, notice="Not for\ndiagnosis.")
    page = show(run, [])
    unfinished, ungated, notice = page.locator("#banners p").all_inner_texts()
    assert "incomplete" in unfinished
    assert words in ungated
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
    shown = [escaped or text for text, escaped in HOSTILE.items()]
    assert texts(page, ".name")[: len(shown)] == shown

    def check(screen):
        assert page.evaluate("[window.hit, document.scripts.length, document.images.length]") == [None, 4, 0]
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert all(character.isprintable() for character in set(page.inner_text(screen)) - set("\n\t"))

    check("#list")
    opened(page)
    for text in shown:
        assert page.text_content(".file") == f"{text}.dcm"
        check("#reader")
        page.keyboard.press("n")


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
    assert (tmp_path / "report0.html").stat().st_size < 6e6
    assert texts(page, ".name") == [f"v{n}" for n in range(19_999, 19_899, -1)]
    assert page.locator("*").count() < 1500
    page.press("#next", "Enter")
    assert page.inner_text("#range") == "Rows 101 to 200 of 20,001"
    page.fill("#page", "999")
    page.press("#page", "Enter")
    assert texts(page, ".name") == ["cut"]
    page.fill("#search", "v0001")
    assert texts(page, ".name") == [f"v{n:05d}" for n in range(19, 9, -1)]


def test_a_large_study_opens_in_parts_at_what_was_searched_for(show):
    page = show(run_of("classify"), [frame(f"f{n:02d}", [0, 0, -n], study="s") for n in range(30)])
    page.fill("#search", "f29")
    reader = opened(page)
    assert reader.locator(".file").inner_text() == "f29"
    assert reader.locator(".item").count() == 6
    reader.get_by_text("24 before these").press("Enter")
    assert reader.locator(".item").count() == 12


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
def test_memory_is_flat_but_for_each_inputs_verdict(cine):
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
    assert peaks[1] < peaks[0] + (50_000 if cine else 1000 * 1000)
    assert not cine or sizes[1] < sizes[0] + 100
