"""Tomosynthesis DICOM files: values, windows, header facts, and what is declined."""

from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid

from radedge.core.contrast import stretch
from radedge.errors import InputError, WrongKindError
from radedge.pipelines.inputs import check_stream, picture_of
from radedge.readers import InputFile, read, read_volume
from radedge.readers.dicom import tomosynthesis
from support.dicom import BIRTH_DATE, LOSSLESS, PATIENT_NAME
from support.volumes import breast, item, write_volume

SLICES = breast()
RAMP = np.arange(1024, dtype=np.uint16).reshape(1, 32, 32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "volume.dcm"


def window(centre, width, function="LINEAR"):
    return {"FrameVOILUTSequence": item(WindowCenter=centre, WindowWidth=width, VOILUTFunction=function)}


@pytest.mark.parametrize("syntax", LOSSLESS, ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize(
    "slices", [SLICES, SLICES * 64, (SLICES >> 2).astype(np.uint8)], ids=["10", "16", "8"]
)
def test_values_are_as_stored(path, syntax, slices):
    volume = read(write_volume(path, slices, syntax=syntax))
    with ThreadPoolExecutor(4) as pool:
        decoded = list(pool.map(volume.decode, range(len(volume))))
    np.testing.assert_array_equal(decoded, slices)
    assert all(
        each.dtype == np.uint16 and each.flags.c_contiguous and each.flags.writeable for each in decoded
    )
    assert (volume.source, volume.notes) == (str(path), ())
    if syntax in uid.JPEG2000TransferSyntaxes and slices.dtype == np.uint16:
        np.testing.assert_array_equal(imagecodecs.jpeg2k_decode(volume.codestreams.fetch(2)), slices[2])
    else:
        assert volume.codestreams is None


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEG2000Lossless])
@pytest.mark.parametrize(
    ("slices", "centre", "options"),
    [
        (1023 - SLICES, 623, {"photometric": "MONOCHROME1"}),
        (1023 - SLICES, 623, {"photometric": "MONOCHROME1", "PresentationLUTShape": None}),
        (1023 - SLICES, 623, {"PresentationLUTShape": "INVERSE"}),
        (SLICES.astype(np.int16) - 512, -112, {"BitsStored": 10}),
        (SLICES.astype(np.int16) - 512, -112, {}),
        ((SLICES + 512) & 1023, -112, {"PixelRepresentation": 1}),
        (511 - SLICES.astype(np.int16), 111, {"BitsStored": 10, "photometric": "MONOCHROME1"}),
    ],
)
def test_twins_look_alike(path, syntax, slices, centre, options):
    shared = window(centre, 301, "LINEAR_EXACT")
    twin = read_volume(write_volume(path, slices, syntax=syntax, shared=shared, **options))
    np.testing.assert_array_equal(stretch(twin.decode(1)), stretch(SLICES[1]))
    np.testing.assert_allclose(
        twin.display(1), 255 * ((SLICES[1] - 400.0) / 301 + 0.5).clip(0, 1), atol=0.501
    )
    assert twin.codestreams is None


@pytest.mark.parametrize(
    ("slices", "options", "padding"),
    [
        (SLICES, {}, None),
        (SLICES, {"PixelPaddingValue": 1023}, (1023, 1023)),
        (
            SLICES,
            {"PixelPaddingValue": 9, "PixelPaddingRangeLimit": 2, "photometric": "MONOCHROME1"},
            (1014, 1021),
        ),
        (SLICES.astype(np.int16), {"PixelPaddingValue": -2000, "BitsStored": 12}, (48, 48)),
        (SLICES, {"PixelPaddingValue": 4095}, None),
    ],
)
def test_padding_is_in_decoded_values(path, slices, options, padding):
    assert read_volume(write_volume(path, slices, **options)).padding == padding


def test_lossy_overshoot_is_clipped(path):
    slices = np.where(SLICES > 0, 1023, 0).astype(np.uint16)[:1]
    encoded = bytes(imagecodecs.jpeg2k_encode(slices[0], level=60, codecformat="j2k", reversible=False))
    assert imagecodecs.jpeg2k_decode(encoded).max() > 1023
    volume = read_volume(write_volume(path, slices, syntax=uid.JPEG2000, encoded=[encoded]))
    assert (volume.decode(0).max(), volume.codestreams) == (1023, None)


@pytest.mark.parametrize(
    ("function", "formula"),
    [
        ("", lambda x: (x - 300 + 0.5) / 19 + 0.5),
        ("LINEAR_EXACT", lambda x: (x - 300) / 20 + 0.5),
        ("SIGMOID", lambda x: 1 / (1 + np.exp(-4 * (x - 300) / 20))),
    ],
)
def test_window_functions(path, function, formula):
    volume = read_volume(write_volume(path, RAMP, shared=window(300, 20, function)))
    np.testing.assert_allclose(volume.display(0), 255 * formula(RAMP[0].astype(float)).clip(0, 1), atol=0.501)


def test_the_nearest_window_or_table_is_shown(path):
    table = item(LUTDescriptor=[2, 199, 12])
    table.add_new("LUTData", "OW", np.array([0, 4095], "<u2").tobytes())
    per_frame = [window(100, 2), {"FrameVOILUTSequence": item(VOILUTSequence=[table])}, window(9, 0), {}]

    def edges(**options):
        volume = read_volume(write_volume(path, RAMP.repeat(4, 0), per_frame=per_frame, **options))
        return [int(np.argmax(volume.display(index) == 255)) for index in range(4)]

    assert edges(shared=window(300, 2), WindowCenter=400, WindowWidth=2) == [100, 200, 300, 300]
    assert edges(WindowCenter=[400, 500], WindowWidth=[2, 2]) == [100, 200, 400, 400]
    assert edges() == [100, 200, 1023, 1023]


@pytest.mark.parametrize(
    ("depths", "ranks"), [([2, 0.5, 7, 1], (2, 0, 3, 1)), ([3, 2, 2, 1], (0, 1, 2, 3)), (None, (0, 1, 2, 3))]
)
def test_depth_orders_slices_only_if_all_differ(path, depths, ranks):
    volume = read_volume(write_volume(path, SLICES, depths=depths))
    assert volume.depths == ranks
    np.testing.assert_array_equal(volume, SLICES)


@pytest.mark.parametrize(
    ("options", "side", "view"),
    [
        ({"per_frame": [{"FrameAnatomySequence": item(FrameLaterality="R")}] * 4}, "R", "rcc"),
        ({"ImageLaterality": "R", "view": "mlo", "ViewPosition": "CC"}, "L", "lmlo"),
        ({"laterality": "U", "ImageLaterality": "R", "Laterality": "L"}, "R", "rcc"),
        ({"laterality": None, "Laterality": "R", "view": None, "ViewPosition": "LM"}, "R", "rlm"),
        ({"ViewCodeSequence": [item(CodeValue="R-10226")]}, "L", "lmlo"),
        ({"view": None, "ViewPosition": "NOTANAME"}, "L", ""),
        ({"laterality": None}, None, ""),
    ],
)
def test_side_and_view(path, options, side, view):
    volume = read_volume(write_volume(path, SLICES, StudyInstanceUID="1.2.3", **options))
    assert (volume.laterality, volume.identity) == (side, ("TEST", "1.2.3", view))
    assert not [secret for secret in (PATIENT_NAME, BIRTH_DATE) if secret in repr(vars(volume))]


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"SOPClassUID": uid.BreastProjectionXRayImageStorageForProcessing}, "projection"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "TOMO_PROJ"]}, "projection"),
        ({"ImageType": ["DERIVED", "PRIMARY", "TOMOSYNTHESIS", "GENERATED_2D"]}, "synthetic 2D"),
        (
            {"shared": {"XRay3DFrameTypeSequence": item(FrameType=["", "", "", "GENERATED_2D"])}},
            "synthetic 2D",
        ),
        (
            {"SOPClassUID": uid.DigitalMammographyXRayImageStorageForPresentation, "ImageType": None},
            "plain mammo",
        ),
        ({"SOPClassUID": uid.CTImageStorage, "Modality": "CT"}, "computed tomography"),
        ({"SOPClassUID": uid.UltrasoundImageStorage, "Modality": "US"}, "ultrasound.*radedge classify"),
    ],
)
def test_other_kinds_are_declined_by_name(path, options, kind):
    with pytest.raises(WrongKindError, match=f"volume.dcm: this is .*{kind}"):
        read_volume(write_volume(path, SLICES[:1], **options))


def test_hologic_sco_is_not_taken_for_its_preview(path):
    dataset = pydicom.dcmread(write_volume(path, SLICES[:1], SOPClassUID=uid.SecondaryCaptureImageStorage))
    dataset.private_block(0x7E01, "HOLOGIC, Inc.", create=True).add_new(0x10, "SQ", [item()])
    dataset.save_as(path)
    for reader in (read, read_volume):
        with pytest.raises(WrongKindError, match="tomosynthesis in Hologic's private SCO"):
            reader(path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"NumberOfFrames": 2_000_000_000}, "over the limit of 1,000"),
        ({"Rows": 9000}, "over the limit of 8,192"),
        ({"Rows": 8000, "Columns": 8000}, "32,000,000 in all"),
        ({"photometric": "PALETTE COLOR"}, "Export them as grey"),
        ({"ConcatenationUID": "1.2.3"}, "one part of a volume"),
    ],
)
def test_refusals(path, options, cause):
    with pytest.raises(InputError, match=cause):
        read_volume(write_volume(path, SLICES, **options))


def test_ultrasound_declines_tomosynthesis(path):
    volume = read(write_volume(path, SLICES))
    for attempt in (
        InputFile(path, True).read,
        lambda: check_stream(volume),
        lambda: picture_of(volume, 224),
        lambda: picture_of(volume[0], 224),
    ):
        with pytest.raises(WrongKindError, match=r"volume.dcm: this is breast tomosynthesis.*radedge screen"):
            attempt()


@pytest.mark.parametrize(("cores", "slices", "threads"), [(2, 1, 2), (2, 4, 1), (16, 4, 4), (24, 12, 3)])
def test_spare_cores_go_to_the_codec(path, monkeypatch, cores, slices, threads):
    used = []
    monkeypatch.setattr(tomosynthesis, "usable_cores", lambda: cores)
    volume = read_volume(write_volume(path, breast(slices)))
    decoded = SLICES[0].copy()
    monkeypatch.setattr(
        imagecodecs, "jpeg2k_decode", lambda _, **how: used.append(how["numthreads"]) or decoded
    )
    assert volume.decode(0) is decoded
    assert used == [threads]
