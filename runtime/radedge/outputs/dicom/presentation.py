"""A presentation state that draws a volume's findings on its own frames, as they are stored."""

from __future__ import annotations

from collections.abc import Sequence

from highdicom import PresentationLUTTransformation, pr
from highdicom.color import CIELabColor
from pydicom.dataset import Dataset

from radedge.findings import Finding, Screening
from radedge.outputs.dicom.envelope import Envelope
from radedge.outputs.dicom.report import outline
from radedge.outputs.dicom.text import one_line
from radedge.outputs.dicom.windows import windows_of
from radedge.readers.dicom.voi import inverted
from radedge.volumes import Volume


def build_presentation(envelope: Envelope, result: Screening, volume: Volume) -> Dataset:
    source = envelope.source
    best = pr.GraphicLayer("FINDINGS", 2, "Each finding on its best slice", CIELabColor(87, 0, 75))
    others = pr.GraphicLayer("EXTENT", 1, "Its other slices", CIELabColor(73, -10, -41))
    notice = pr.GraphicLayer("NOTICE", 3, "What the results are for", CIELabColor(80, 14, 72))
    band = pr.TextObject(envelope.caution, "DISPLAY", bounding_box=(0.02, 0.9, 0.98, 0.99))
    annotations = [pr.GraphicAnnotation(source.images[:1], notice, text_objects=[band])]
    for rank, finding in enumerate(result.findings, 1):
        name = f"Finding {rank}"
        box = pr.GraphicObject(
            "POLYLINE", outline(finding.box), "PIXEL", tracking_id=name, tracking_uid=envelope.uid(name)
        )
        # The anchor is on the side that has more room.
        x = finding.box.x1 if finding.box.x0 + finding.box.x1 < result.shape[1] else finding.box.x0
        text = f"{rank}: {finding.label} {finding.probabilities.max():.0%}, score {finding.score:.2f}"
        label = pr.TextObject(one_line(text), "PIXEL", anchor_point=(float(x), float(finding.box.y1)))
        for layer, slices, texts in (
            (best, [finding.slice], [label]),
            (others, other_slices(finding, volume.depths), None),
        ):
            if slices:
                drawn = pr.GraphicAnnotation(source.images[:1], layer, None, None, [box], texts)
                drawn.add_new("ReferencedImageSequence", "SQ", source.references(slices))
                annotations.append(drawn)
    rescale, windows = windows_of(source, volume, result.findings[0].slice)
    shape = "INVERSE" if inverted(source.dataset) else "IDENTITY"
    state = pr.GrayscaleSoftcopyPresentationState(
        source.images,
        device_serial_number=envelope.origin.bundle_hash[:16],
        content_label="RADEDGE",
        content_description=one_line(envelope.origin.notice or envelope.caution),
        graphic_annotations=annotations,
        graphic_layers=[others, best, notice],
        modality_lut_transformation=rescale,
        voi_lut_transformations=windows,
        presentation_lut_transformation=PresentationLUTTransformation(presentation_lut_shape=shape),
        **envelope.arguments("boxes", 1),
    )
    del state.GraphicAnnotationSequence[0].ReferencedImageSequence  # So the notice is on every image.
    return envelope.seal(state)


def other_slices(finding: Finding, depths: Sequence[int]) -> list[int]:
    """None if the frames are stored out of order, as its range then spans slices that lie elsewhere."""
    in_order = list(depths) in (sorted(depths), sorted(depths, reverse=True))
    return [index for index in range(*finding.slice_range) if in_order and index != finding.slice]
