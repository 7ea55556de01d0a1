"""Results as DICOM objects in their source's study. Importing these modules imports highdicom."""
