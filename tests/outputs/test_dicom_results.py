import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import highdicom
import numpy as np
import pytest
from PIL import Image
from pydicom import config, dcmread, uid
from pydicom.dataelem import DataElement
from pydicom.sr.codedict import codes

from radedge.core.findings import Finding, Prototype, Screening
from radedge.core.geometry import Box
from radedge.core.results import Provenance, Unanswered
from radedge.outputs.writer import Writer
from radedge.phantoms import breast as phantom
from radedge.pipelines.base import Job
from radedge.pipelines.dbt import pipeline
from radedge.pipelines.radformer.model import RadFormerModel
from radedge.readers.volumes import read_volume
from support.dicom import PATIENT_NAME, encode, picture, write_ultrasound
from support.programs import dciodvfy_errors, run
from support.shared import ROOT, shared
from support.volumes import breast, item, write_series, write_volume

ULTRASOUND, DBT = ROOT / "engines/demo-ultrasound", ROOT / "engines/demo-dbt"
ORIGIN = Provenance("gbc", "ab" * 32, "cpu", "openvino", "fp32", "reference")


def finding(box=(4, 6, 20, 30), index=1, extent=(1, 2), classes=("benign", "cancer"), probability=0.75):
    odds, box = np.float32([1 - probability, probability]), Box(*box)
    prototypes = (Prototype(0, classes[1], 2.0, 1.0, Box(0, 0, 32, 32)),)
    maps, crop = np.ones((1, 7, 7), np.float32), np.zeros((224, 224), np.uint8)
    return Finding(classes, np.log(odds), odds, prototypes, maps, crop, box, index, extent, 0.5, box)


@pytest.fixture
def objects(tmp_path, monkeypatch):
    """The files that a volume gets for these findings, by kind."""

    def write(files, *findings, origin=ORIGIN, digest="content", captures=1):
        files = list(map(str, files))
        monkeypatch.setattr("radedge.pipelines.dbt.review.CAPTURES", captures)

        def model(volume, progress, previews):
            return Screening(files[0], origin, len(volume), volume.decode(0).shape, False, findings)

        writer = Writer(tmp_path, {files[0]: 1}, dicom=True, settings={"stride": 1}, digest=lambda _: digest)
        job = Job(1, files, (volume := read_volume(files)).laterality, volume.notes)
        ((line,),) = pipeline.PIPELINE.run(model, [job], writer, lambda count: None)
        return {name[:-4].rpartition("-")[2]: tmp_path / name for name in line["dicom"]}

    return write


def groups(path):
    return highdicom.sr.srread(path).content.get_planar_roi_measurement_groups()


def texts(path):
    return " ".join(each.value for each in dcmread(path).iterall() if each.keyword == "TextValue")


def places(references):
    """Instance UIDs with frame numbers, or with 0 for a whole image."""
    numbers = (np.array(each.get("ReferencedFrameNumber", 0), int, ndmin=1) for each in references)
    return [
        (ref.ReferencedSOPInstanceUID, n) for ref, own in zip(references, numbers, strict=True) for n in own
    ]


def drawn(path, layer):
    annotations = [each for each in dcmread(path).GraphicAnnotationSequence if each.GraphicLayer == layer]
    return [(places(a.ReferencedImageSequence), a.GraphicObjectSequence[0].GraphicData) for a in annotations]


def ring(box):
    x0, y0, x1, y1 = box
    return [x0, y0, x1, y0, x1, y1, x0, y1, x0, y0]


def read_lines(out):
    return [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("layout", ["frames", "reversed", "shuffled", "series"])
def test_boxes_are_on_their_stored_frames_in_valid_objects(objects, tmp_path, layout):
    depths = {"reversed": [5, 4, 3, 2, 1, 0], "shuffled": [3, 0, 5, 1, 4, 2]}.get(layout, list(range(6)))
    if layout == "series":
        files = write_series(tmp_path / "in", breast(6), SOPClassUID=uid.CTImageStorage)
        slices = [(dcmread(file).SOPInstanceUID, 0) for file in files]
    else:
        files = [write_volume(tmp_path / "in.dcm", breast(6), depths=depths)]
        slices = [(dcmread(files[0]).SOPInstanceUID, frame) for frame in range(1, 7)]
    found = finding((0, 0, 40, 48), 0, (0, 1)), finding((30, 41, 40, 48), 4, (2, 6))
    written = objects(files, *found, captures=2)
    assert list(written) == ["sc01", "sc02", "pr", "sr"]
    assert drawn(written["pr"], "FINDINGS") == [([slices[each.slice]], ring(each.box)) for each in found]
    others = [] if layout == "shuffled" else [([slices[2], slices[3], slices[5]], ring(found[1].box))]
    assert drawn(written["pr"], "EXTENT") == others
    for group, each, kind in zip(groups(written["sr"]), found, ("sc01", "sc02"), strict=True):
        assert group.roi.value.ravel().tolist() == ring(each.box)
        assert places(group.roi.ContentSequence[0].ReferencedSOPSequence) == [slices[each.slice]]
        assert places(dcmread(written[kind]).SourceImageSequence) == [slices[each.slice]]
        assert group.finding_type == codes.SCT.Malignant
        assert group.finding_sites[0].laterality == codes.SCT.Left
        assert [measurement.value for measurement in group.get_measurements()] == [25, 75, 50]
    assert not set().union(*map(dciodvfy_errors, written.values()))
    assert "Test passed" in run("dcmpschk", written["pr"])


def window(centre, width, **more):
    return {"FrameVOILUTSequence": item(WindowCenter=centre, WindowWidth=width, **more)}


def rescale(slope, intercept):
    values = item(RescaleSlope=slope, RescaleIntercept=intercept, RescaleType="US")
    return {"PixelValueTransformationSequence": values}


def table():
    curve = item(LUTDescriptor=[512, 256, 12])
    curve.add_new("LUTData", "OW", (np.linspace(0, 1, 512) ** 2 * 4095).astype("<u2").tobytes())
    return {"FrameVOILUTSequence": item(VOILUTSequence=[curve])}


@pytest.mark.parametrize(
    "options",
    [
        {"shared": window(500, 300)},
        {"shared": window(500, 300), "photometric": "MONOCHROME1"},
        {"per_frame": [window(400, 200), window(600, 500)]},
        {"per_frame": [window(0, 400) | rescale(1, -500), window(900, 700) | rescale(2, 0)]},
        {"shared": table()},
        {},
        {"photometric": "MONOCHROME1"},
    ],
)
def test_dcmtk_shows_a_frame_through_the_presentation_state_as_radedge_does(objects, tmp_path, options):
    source = write_volume(tmp_path / "in.dcm", breast(2), syntax=uid.ExplicitVRLittleEndian, **options)
    state = objects([source], finding(), captures=0)["pr"]
    for index in range(2) if "per_frame" in options else [1]:
        run("dcmp2pgm", "-p", state, "-f", index + 1, source, tmp_path / "shown.pgm")
        shown = np.asarray(Image.open(tmp_path / "shown.pgm"), int)
        assert np.abs(shown - read_volume(source).display(index)).max() <= 1
    assert not dciodvfy_errors(state)


def test_a_sigmoid_window_stays_one(objects, tmp_path):
    source = write_volume(tmp_path / "in.dcm", breast(2), shared=window(500, 300, VOILUTFunction="SIGMOID"))
    (kept,) = dcmread(objects([source], finding(), captures=0)["pr"]).SoftcopyVOILUTSequence
    assert (kept.WindowCenter, kept.WindowWidth, kept.VOILUTFunction) == (500, 300, "SIGMOID")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("declared", "name", "label"),
    [
        (None, b"PLAIN^NAME", "été 癌"),
        ("ISO_IR 100", "ÄÖÜ^ßé".encode("latin-1"), "été ?"),
        ("ISO_IR 192", "甲^乙".encode(), "été 癌"),
        ("GB18030", "甲^乙".encode("gb18030"), "été 癌"),
        (["", "ISO 2022 IR 87"], "A^B=甲^乙".encode("iso2022_jp"), "ete 癌"),
        (None, "甲^乙".encode("gbk"), "ete ?"),  # Undeclared.
        ("ISO_IR 192", "ÄÖÜ^ßé".encode("latin-1"), "été 癌"),  # Misdeclared.
        ("KLINGON", b"\xc4\xd6^\xdc", "ete ?"),
    ],
)
def test_names_keep_their_bytes_and_radedges_text_fits_itself_in(objects, tmp_path, declared, name, label):
    syntax = uid.ImplicitVRLittleEndian
    header = dcmread(
        write_volume(tmp_path / "in.dcm", breast(2), syntax=syntax, SpecificCharacterSet=declared)
    )
    name += b" " * (len(name) % 2)
    header.PatientName, header.StudyDescription = "N" * len(name), "N" * len(name)
    header.OtherPatientIDsSequence = [item(PatientID="N" * len(name), TypeOfPatientID="TEXT")]
    header.add(DataElement("PatientSex", "CS", "unknown", validation_mode=config.IGNORE))
    header.save_as(source := tmp_path / "in.dcm")
    source.write_bytes(source.read_bytes().replace(b"N" * len(name), name))
    written = objects([source], finding(classes=("other", "été 癌")))
    for path in written.values():
        assert path.read_bytes().count(name) == 3
        assert (str(dcmread(path).PatientName), dcmread(path).PatientSex) == (
            str(dcmread(source).PatientName),
            "unknown",
        )
    assert groups(written["sr"])[0].finding_type.meaning == label


def test_an_attribute_that_cannot_be_parsed_counts_as_absent(objects, tmp_path):
    data = write_volume(path := tmp_path / "a.dcm", breast(), PatientSex="").read_bytes()
    path.write_bytes(data.replace(b"\x10\0\x40\0CS", b"\x10\0\x40\0CZ"))
    assert dcmread(objects([path])["sr"]).PatientName == PATIENT_NAME


def test_a_volume_with_no_findings_gets_a_report_that_says_so(objects, tmp_path):
    bare = dict.fromkeys(["PatientName", "PatientID", "PatientBirthDate"])
    written = objects([write_volume(tmp_path / "in.dcm", breast(), laterality=None, **bare)])
    assert (list(written), groups(written["sr"])) == (["sr"], [])
    assert "No findings." in texts(written["sr"])
    assert not dciodvfy_errors(written["sr"])


@pytest.mark.parametrize(
    ("count", "header", "flag"),
    [
        (5, {}, "PARTIAL"),
        (5, {"ImagesInAcquisition": 1}, "PARTIAL"),
        (1, {"ImagesInAcquisition": 1}, "PARTIAL"),
        (5, {"ImagesInAcquisition": 5}, "COMPLETE"),
        (5, {"BodyPartThickness": 22}, "PARTIAL"),
        (5, {"BodyPartThickness": 5}, "COMPLETE"),
    ],
)
def test_a_series_is_complete_only_if_its_headers_confirm_it(objects, tmp_path, count, header, flag):
    report = objects(write_series(tmp_path / "in", breast(count), **header))["sr"]
    assert dcmread(report).CompletionFlag == flag
    assert ("No findings." in texts(report)) == (flag == "COMPLETE")
    assert ("MAY BE INCOMPLETE" in texts(report)) == (flag == "PARTIAL")


def test_only_the_best_findings_have_captures_and_any_notice_is_in_every_object(objects, tmp_path):
    notice = "Not cleared. " + "A long\\notice,\non lines. " * 5
    source = write_volume(tmp_path / "in.dcm", breast())
    written = objects([source], *[finding()] * 3, origin=replace(ORIGIN, notice=notice), captures=2)
    assert (list(written), len(groups(written["sr"]))) == (["sc01", "sc02", "pr", "sr"], 3)
    assert "Only the best 2 findings have a picture." in texts(written["sr"])
    for path in written.values():
        assert dcmread(path).SeriesDescription.endswith(": Not cleared")
        assert path.read_bytes().count(b"A long/notice, on lines.") >= 5
        assert not dciodvfy_errors(path)


def test_uids_change_with_the_image_the_bundle_or_the_findings_but_not_the_last_digits(objects, tmp_path):
    source = write_volume(tmp_path / "in.dcm", breast())

    def uids(found, **options):
        written = map(dcmread, objects([source], found, captures=0, **options).values())
        return {each for result in written for each in (result.SOPInstanceUID, result.SeriesInstanceUID)}

    first = uids(finding())
    assert len(first) == 4
    assert uids(finding(probability=0.7501), origin=replace(ORIGIN, device="cuda:0")) == first
    assert not first & uids(finding(probability=0.3))
    assert not first & uids(finding(), digest="other")
    assert not first & uids(finding(), origin=replace(ORIGIN, bundle_hash="cd" * 32))


def test_real_ultrasound_gets_objects_with_no_error_that_it_did_not_bring(cli, tmp_path):
    names = ["rgb_planar", "rgb_big_endian_small", "cine_palette_rle_regions", "mono2_jpeg_lossless_regions"]
    sources = [shared(f"data/dicom/us_{name}.dcm") for name in names]
    options = "--dicom", "--any-image", "--workers", 0
    assert cli("classify", ULTRASOUND, *sources, "-o", tmp_path, *options)[0] == 0
    for source in sources:
        header, lines = (
            dcmread(source),
            [each for each in read_lines(tmp_path) if each["source"] == str(source)],
        )
        capture, report = paths = [tmp_path / name for name in lines[0]["dicom"]]
        for path in paths:
            result = dcmread(path)
            assert result.StudyInstanceUID == header.StudyInstanceUID
            assert result.PatientName == header.PatientName
            assert result.SeriesInstanceUID != header.SeriesInstanceUID
            assert "Demonstration weights" in result.SeriesDescription
            assert dciodvfy_errors(path) <= dciodvfy_errors(source)
        worst, (group,) = max(lines, key=lambda each: each.get("decides", False)), groups(report)
        (reference,) = group.roi.ContentSequence[0].ReferencedSOPSequence
        assert places([reference]) == [(header.SOPInstanceUID, worst["frame"] + 1 if lines[1:] else 0)]
        assert reference.ReferencedSOPClassUID == header.SOPClassUID
        assert group.roi.value.ravel().tolist() == ring(worst["roi"]["box"])
        assert group.finding_type.meaning.lower() == worst["label"]
        percentages = [round(100 * each, 2) for each in worst["probabilities"].values()]
        assert [each.value for each in group.get_measurements()] == percentages
        assert worst["bundle"]["hash"] in texts(report)
        assert "Measurement Group" in run("dsrdump", "-Ev", report)
        # The two differ only in how a cine's frames are counted.
        same = dcmread(capture).pixel_array == np.asarray(Image.open(tmp_path / worst["picture"]))
        assert same.all() if len(lines) == 1 else same[200:].all()


def test_a_turned_volumes_boxes_come_back_on_its_stored_lesion(cli, tmp_path):
    slices, (lesion,) = phantom.volume(np.random.default_rng(1), ["cancer"], "L")
    turned = slices[lesion.slice - 2 :, ::-1, ::-1][:5].copy()
    source = write_volume(tmp_path / "in.dcm", turned, syntax=uid.ExplicitVRLittleEndian)
    assert (
        cli("screen", DBT, source, "-o", tmp_path / "out", "--dicom", "--any-image", "--workers", 0)[0] == 0
    )
    (line,) = read_lines(tmp_path / "out")
    assert line["turned"]
    assert len(line["pictures"]) == len(line["findings"])
    boxes = drawn(tmp_path / "out" / line["dicom"][-2], "FINDINGS")
    assert [(at[0][1] - 1, data) for at, data in boxes] == [
        (f["slice"], ring(f["box"])) for f in line["findings"]
    ]
    (x0, y0, _, _, x1, y1, *_), truth = boxes[0][1], lesion.box.turned(turned.shape[1:])
    assert truth.x0 < (x0 + x1) / 2 < truth.x1
    assert truth.y0 < (y0 + y1) / 2 < truth.y1


def test_inputs_without_a_study_or_a_verdict_get_no_objects_and_results_are_never_inputs(cli, tmp_path):
    (scans := tmp_path / "in").mkdir()
    Image.fromarray(picture()).save(scans / "a.png")
    write_ultrasound(scans / "b.dcm", picture(), StudyInstanceUID=None)
    write_ultrasound(scans / "c.dcm", np.zeros((48, 64), np.uint8))
    frames, syntax = [picture(), np.zeros((48, 64), np.uint8), picture(seed=1)], uid.JPEGLSLossless
    encoded = [encode(frame, syntax) for frame in frames]
    write_ultrasound(scans / "d.dcm", frames, syntax, encoded=[*encoded[:2], encoded[2][:100]])
    options = "--dicom", "--no-pictures", "--any-image", "--workers", 0
    status, _, errors = cli("classify", ULTRASOUND, scans, "-o", scans / "out", *options)
    png, unfiled, blank, cine, *_ = read_lines(scans / "out")
    assert status == 1
    assert png["dicom"] == unfiled["dicom"] == []
    assert "dicom" not in blank
    assert "a.png: it is not DICOM" in errors
    assert "b.dcm: it has no valid StudyInstanceUID" in errors
    assert PATIENT_NAME not in errors + (scans / "out/results.jsonl").read_text()
    capture, report = (scans / "out" / name for name in cine["dicom"])
    assert set(scans.glob("out/dicom/*")) == {capture, report}
    assert dcmread(report).CompletionFlag == "PARTIAL"
    assert "INCOMPLETE: 1 of 3 frames" in texts(report)
    assert "1 blank" in texts(report)

    relabelled = dcmread(capture)  # As some archives do.
    relabelled.Modality = "US"
    relabelled.save_as(capture)
    assert cli("classify", ULTRASOUND, capture.parent, "-o", tmp_path / "again", *options)[0] == 1
    assert ["own results" in line["reason"] for line in read_lines(tmp_path / "again")] == [True, True]


def test_a_declined_input_gets_a_report_that_says_why(cli, tmp_path):
    bars = np.repeat(np.uint8([0, 255, 60, 200]), 80)[None].repeat(240, axis=0)
    source, out = write_ultrasound(tmp_path / "a.dcm", bars), tmp_path / "out"
    cli("classify", ULTRASOUND, source, "-o", out, "--dicom", "--workers", 0)
    (line,) = read_lines(out)
    assert line["status"] == "declined"
    (report,) = (out / name for name in line["dicom"])
    assert f"NOT ANALYSED (declined): {line['reason'].partition('a.dcm: ')[2]}" in texts(report)
    assert "a.dcm" not in texts(report)
    assert not dciodvfy_errors(report)


def test_a_short_file_name_is_not_taken_for_part_of_a_reason(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_ultrasound(tmp_path / "1", picture())
    keys = Writer(tmp_path, {"1": 1}).add_no_result(
        ["1"], ORIGIN, "declined", "1: in 12 frames, it is a menu."
    )
    assert "(declined): in 12 frames, it is a menu." in texts(tmp_path / keys["dicom"][0])


def test_a_clip_with_a_declined_frame_is_not_reported_as_whole(cli, tmp_path, monkeypatch):
    def declining(model, frames):
        for result in stream(model, frames):
            yield Unanswered(result.source, 1, "declined", "it is a menu.") if result.frame == 1 else result

    stream, out = RadFormerModel.stream, tmp_path / "out"
    monkeypatch.setattr(RadFormerModel, "stream", declining)
    source = write_ultrasound(tmp_path / "a.dcm", [picture()] * 3)
    cli("classify", ULTRASOUND, source, "-o", out, "--dicom", "--any-image", "--workers", 0)
    (report,) = out.glob("dicom/*-sr.dcm")
    assert dcmread(report).CompletionFlag == "PARTIAL"
    assert "INCOMPLETE: 1 of 3 frames" in texts(report)
    assert "it is a menu." in (out / "inputs.csv").read_text()


def test_objects_follow_their_inputs_and_an_older_folder_resumes(cli, tmp_path):
    source, out = write_ultrasound(tmp_path / "a.dcm", picture()), tmp_path / "out"
    command = "classify", ULTRASOUND, source, "-o", out, "--no-pictures", "--any-image", "--workers", 0

    def uids():
        return {dcmread(path).SOPInstanceUID for path in out.glob("dicom/*")}

    assert cli(*command)[0] == 0
    with closing(sqlite3.connect(out / "ledger.sqlite")) as ledger, ledger:
        ledger.execute("UPDATE run SET value = json_remove(value, '$.dicom') WHERE key = 'request'")
    assert "An earlier run had done 1" in cli(*command)[2]
    assert "made without --dicom" in cli(*command, "--dicom")[2]
    assert cli(*command, "--dicom", "--force")[0] == 0
    first = uids()
    assert "made with --dicom" in cli(*command)[2]
    assert (cli(*command, "--dicom", "--force")[0], uids(), len(first)) == (0, first, 2)
    write_ultrasound(source, np.zeros((48, 64), np.uint8))
    assert (cli(*command, "--dicom")[0], uids()) == (1, set())


def test_a_finding_is_headlined_by_its_suspicion_and_explained_by_what_decided_it(objects, tmp_path):
    terms = [(9.0, -0.5), (8.0, -0.25), (7.0, 0.5), (2.0, 2.0), (1.0, 1.0)]
    prototypes = tuple(Prototype(n, "cancer", *each, Box(0, 0, 9, 9)) for n, each in enumerate(terms))
    doubtful = replace(
        finding(probability=0.9999),
        logits=np.float32([-9, 2]),
        prototypes=prototypes,
        similarity_maps=np.ones((5, 7, 7), np.float32),
        score=0.27,
    )
    path = write_volume(tmp_path / "a.dcm", np.random.default_rng(0).integers(0, 999, (3, 40, 30), "u2"))
    report = texts(objects([path], doubtful)["sr"])
    assert "cancer, suspicion 27%, on slice 2" in report
    assert "to cancer: 3 (cancer), similarity 2.00 x weight +2.00 = +4.00; 2 (cancer)" in report
    assert "The rest add -6.50." in report
    (card,) = pipeline.PIPELINE.summarise(
        [{"source": "a", "slices": 3, "findings": [doubtful.to_dict()]}], doubtful.classes
    ).details["findings"]
    assert [number for number, *_ in card[8]] == [3, 2, 4]
    assert card[9] == -6.5
