"""DICOM files: header → bytes of a frame → stored values → displayed pixels.

Importing these modules imports pydicom. Their errors leave out the path, so call them inside
``faults.reading``. ``header``, ``frame_index`` and ``stored`` hold for any modality.
"""
