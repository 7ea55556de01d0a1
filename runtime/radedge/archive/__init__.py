"""Running a bundle over any number of files: resumable, isolated, on every core and GPU or a cluster."""
