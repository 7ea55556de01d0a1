"""Write small synthetic tomosynthesis DICOM files."""

import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset

from support.dicom import write_ultrasound

VIEW_CODES = {"cc": "399162004", "mlo": "399368009"}
AXES = [0, 1, 0, 0, 0, -1]  # the normal points along −x


def item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def breast(count=4, height=48, width=40, seed=0):
    """Noisy 10-bit slices, N×H×W, with tissue on the left and air on the right."""
    tissue = np.random.default_rng(seed).normal(500, 60, (count, height, width)).clip(1, 1023)
    return (tissue * (np.arange(width) < 0.7 * width)).astype(np.uint16)


def write_volume(
    path,
    slices,
    *,
    laterality="L",
    view="cc",
    syntax=uid.JPEG2000Lossless,
    photometric="MONOCHROME2",
    depths=None,
    shared=None,
    per_frame=None,
    **attributes,
):
    """Write N×H×W stored values as Breast Tomosynthesis Image Storage. Returns ``path``.

    ``depths`` are millimetres along the normal. ``shared`` maps functional groups to their items, and
    ``per_frame`` is a list of such maps. ``attributes`` set DICOM keywords, ``None`` removes one, and
    ``encoded`` replaces the frames' bytes. Bits Stored is 10 if uint16 values fit that.
    """
    shared = {"PlaneOrientationSequence": item(ImageOrientationPatient=AXES), **(shared or {})}
    if laterality:
        shared["FrameAnatomySequence"] = item(FrameLaterality=laterality)
    frames = [
        {"PlanePositionSequence": item(ImagePositionPatient=[-depth, 0, 0]), **groups}
        for depth, groups in zip(depths or [0] * len(slices), per_frame or [{}] * len(slices), strict=True)
    ]
    ten_bits = slices.dtype == np.uint16 and slices.max() < 1024
    values = {
        "SOPClassUID": uid.BreastTomosynthesisImageStorage,
        "Modality": "MG",
        "ImageType": ["DERIVED", "PRIMARY", "TOMOSYNTHESIS", "NONE"],
        "NumberOfFrames": len(slices),
        "BitsStored": 10 if ten_bits else 8 * slices.itemsize,
        "PhotometricInterpretation": photometric,
        "PresentationLUTShape": "INVERSE" if photometric == "MONOCHROME1" else "IDENTITY",
        "ViewCodeSequence": [item(CodeValue=VIEW_CODES[view], CodingSchemeDesignator="SCT")]
        if view
        else None,
        "SharedFunctionalGroupsSequence": [_groups(shared)],
        "PerFrameFunctionalGroupsSequence": [_groups(groups) for groups in frames],
        **attributes,
    }
    return write_ultrasound(path, list(slices), syntax, **values)


def write_series(folder, slices, *, name="a", positions=True, **options):
    """One file for each slice, with names that do not sort in order. Returns the paths in order."""
    folder.mkdir(parents=True, exist_ok=True)
    options = {"SeriesInstanceUID": uid.generate_uid(entropy_srcs=[name]), **options}
    return [
        write_volume(
            folder / f"{name}{(index + 1) * 37 % 101}.dcm",
            slices[index : index + 1],
            **{"depths": [index if positions else 0], "InstanceNumber": index + 1, **options},
        )
        for index in range(len(slices))
    ]


def _groups(groups):
    return item(**{keyword: [value] for keyword, value in groups.items()})
