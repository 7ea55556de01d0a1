"""Every reference DICOM file, against what other decoders made of it."""

import shutil

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid

from radedge.core.volumes import Volume
from radedge.errors import WrongKindError
from radedge.readers import InputFile, discover_volumes, read, read_volume
from radedge.readers.dicom.frame_index import FrameIndex
from radedge.readers.dicom.header import read_header
from radedge.readers.dicom.stored import codestream, decode_frame
from radedge.readers.jpeg import check_jpeg_2000, check_lossless_jpeg
from support.shared import shared, shared_json

pytestmark = pytest.mark.filterwarnings("error")


def files(keep):
    expected = shared_json("data/dicom/expected.json")
    found = [(shared(f"data/dicom/{name}"), facts) for name, facts in expected.items() if keep(facts)]
    assert found
    return found


def test_ultrasound_is_read_whatever_its_name(tmp_path):
    for path, facts in files(lambda facts: facts["modality"] == "US"):
        frames = read(shutil.copyfile(path, tmp_path / "scan.jpg"))
        assert len(frames) == facts["frames"], path
        pixels = [np.asarray(frame) for frame in frames]
        grey = facts["photometric_interpretation"].startswith("MONO")
        shape = (facts["rows"], facts["columns"]) + (() if grey else (3,))
        assert {(each.shape, each.dtype.name, each.flags.c_contiguous) for each in pixels} == {
            (shape, "uint8", True)
        }, path
        mean = facts.get(
            "palette_rgb8_mean",
            facts["cross_check"]["first_frame_mean"] if "cross_check" in facts else facts["first_frame_mean"],
        )
        assert pixels[0].mean() == pytest.approx(mean, abs=1e-3), path


def test_other_objects_are_declined_by_name():
    for path, facts in files(lambda facts: facts["modality"] != "US"):
        with pytest.raises(WrongKindError) as caught:
            InputFile(path, True).read()
        reason = str(caught.value).removeprefix(f"{path}: ")
        assert facts["sop_class"] in reason
        assert not facts["modality"] or f"modality {facts['modality']}" in reason


def test_tomosynthesis_is_read_and_all_else_is_declined_by_name():
    kinds = {
        "mg_ge_mono1_for_processing_stub.dcm": "a plain mammogram",
        "mg_ge_sigmoid_voi_lut_jpeg_lossless.dcm": "a plain mammogram",
        "mg_ge_sigmoid_voi_lut_stub.dcm": "a plain mammogram",
        "mg_hologic_tomo_projection_header.dcm": "projection data in Hologic's private",
    }
    for path, facts in files(lambda facts: True):
        if not path.name.startswith("dbt_"):
            with pytest.raises(WrongKindError, match=kinds.get(path.name, facts["sop_class"])):
                read_volume(path)
            continue
        volume = read(path)
        assert (volume.depths, volume.laterality) == ((0, 1, 2, 3), "L")
        assert (volume.identity.patient, volume.identity.view) == ("DBT-P00853", "lcc")
        assert volume.codestreams.largest == 1023
        np.testing.assert_array_equal(volume, pydicom.dcmread(path).pixel_array)
    found = discover_volumes([shared("data/dicom")])
    statuses = ["ok" if isinstance(each, Volume) else each.status for each in found]
    assert [status for status in statuses if status != "skipped"] == ["ok"]


def test_the_streams_of_real_encoders_show_no_damage():
    def checked(facts):
        syntax = facts["transfer_syntax_uid"]
        return syntax in uid.JPEG2000TransferSyntaxes or syntax == uid.JPEGLosslessSV1

    for path, _ in files(checked):
        header = read_header(path)
        index = FrameIndex(header)
        encoding, data = index.encoding, index.fetch(0)
        if header.syntax == uid.JPEGLosslessSV1:
            check_lossless_jpeg(data, decode_frame(data, encoding))
        else:
            check_jpeg_2000(codestream(data, encoding))


def test_stored_values_of_every_modality():
    for path, facts in files(lambda facts: facts.get("mean_of") == "stored values"):
        index = FrameIndex(read_header(path))
        values = decode_frame(index.fetch(0), index.encoding)
        assert values.mean() == pytest.approx(facts["first_frame_mean"], abs=0.02), path


def test_secondary_captures_are_read_once_marked_as_ultrasound(tmp_path):
    def capture(facts):
        return facts["sop_class_uid"] == uid.SecondaryCaptureImageStorage and facts["bits_stored"] == 8

    for path, facts in files(capture):
        dataset = pydicom.dcmread(path, force=True)
        dataset.Modality = "US"
        dataset.save_as(tmp_path / "capture")
        mean = np.asarray(read(tmp_path / "capture")[0]).mean()
        assert mean == pytest.approx(facts["first_frame_mean"], abs=0.02), path


@pytest.mark.parametrize(
    "names",
    [
        ("us_palette_regions", "us_palette_big_endian_regions"),
        ("us_palette_regions", "us_cine_palette_rle_regions"),
        ("us_rgb", "us_ybr_rct_jpeg2000_lossless"),
    ],
)
def test_twins_have_equal_pixels(names):
    np.testing.assert_array_equal(*(np.asarray(read(shared(f"data/dicom/{name}.dcm"))[0]) for name in names))


@pytest.mark.parametrize(
    ("name", "region", "notes"),
    [
        ("us_palette_regions", (120, 60, 800, 519), 0),
        ("us_palette_big_endian_regions", (120, 60, 800, 519), 0),
        ("us_cine_ybr422_jpeg_acuson", (27, 48, 549, 392), 0),
        ("us_cine_ybr422_jpeg_sonosite", None, 1),
        ("us_rgb", None, 0),
    ],
)
def test_tissue_regions(name, region, notes):
    frame = read(shared(f"data/dicom/{name}.dcm"))[-1]
    assert (frame.region, len(frame.notes)) == (region, notes)


def test_files_like_those_of_public_bug_reports():
    for name, facts in shared_json("data/reports/expected.json").items():
        if "frames" not in facts:
            continue
        frames = read(shared(f"data/reports/{name}"))
        pixels = [np.asarray(frame) for frame in frames]
        assert len(pixels) == facts["frames"], name
        assert pixels[0].shape[:2] == (facts["rows"], facts["columns"]), name
        assert pixels[0].mean() == pytest.approx(facts["mean"], abs=0.5), name
        assert round(facts["rows"] * frames[0].aspect) == facts.get("displayed_shape", [facts["rows"]])[0], (
            name
        )
        if "first_frame" in facts:
            with Image.open(shared(f"data/reports/{facts['first_frame']}")) as image:
                right = np.atleast_3d(np.asarray(image, int))
            assert np.abs(np.atleast_3d(pixels[0]) - right).mean() < 3, name


@pytest.mark.parametrize(
    ("name", "anatomy"),
    [
        ("us_abdomen_mono2_jpegls", "abdomen"),
        ("us_palette_regions", "fetus"),
        ("us_mono2_jpeg_lossless_regions", "heart"),
        ("us_rgb", None),
    ],
)
def test_anatomy(name, anatomy):
    assert read(shared(f"data/dicom/{name}.dcm"))[0].anatomy == anatomy
