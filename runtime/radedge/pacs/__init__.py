"""Talking to a PACS, by DICOMweb or by DICOM's own protocol. Runs and the node share it."""
