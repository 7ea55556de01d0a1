"""The other ends of a DICOM node, and the node as a process. All listen on 127.0.0.1."""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

from pydicom import dcmread, uid
from pynetdicom import AE, evt

from radedge.pacs.base import CLASSES
from radedge.pacs.scu import ResponseProvider


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def associate(port, datasets, calling="SCANNER", called="RADEDGE", tls=None):
    entity = AE(calling)
    for sop_class, syntax in {(each.SOPClassUID, each.file_meta.TransferSyntaxUID) for each in datasets}:
        entity.add_requested_context(sop_class, syntax)
    association = entity.associate("127.0.0.1", port, ae_title=called, tls_args=tls and (tls, "127.0.0.1"))
    association.dimse = ResponseProvider(association)
    return association


def store(port, *paths, **options):
    """Each file's status, or None if the association was refused."""
    datasets = [dcmread(path) for path in paths]
    association = associate(port, datasets, **options)
    if not association.is_established:
        return None
    try:
        return [association.send_c_store(dataset).Status for dataset in datasets]
    finally:
        association.release()


class Archive:
    """Keeps every object that it is sent, repeats included. ``status`` may be changed while it runs."""

    def __init__(self, port=0, classes=None, tls=None, syntax=uid.ExplicitVRLittleEndian):
        self.stored, self.status = [], 0
        entity = AE("PACS")
        for sop_class in classes or CLASSES.values():
            entity.add_supported_context(sop_class, syntax)
        handlers = [(evt.EVT_C_STORE, self._store)]
        self._server = entity.start_server(("127.0.0.1", port), False, tls, handlers)
        self.port = self._server.server_address[1]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._server.shutdown()

    @property
    def modalities(self):
        return [dataset.Modality for dataset in self.stored]

    def _store(self, event):
        if not self.status:
            self.stored.append(event.dataset)
        return self.status


class Node:
    def __init__(self, process, log):
        self.process, self._log = process, log
        self.port = int(self.says(r"Listening as \w+ on 127.0.0.1:(\d+)")[1])

    @property
    def log(self):
        return self._log.read_text()

    def says(self, pattern):
        until(lambda: re.search(pattern, self.log) or self.process.poll() is not None)
        match = re.search(pattern, self.log)
        assert match, self.log
        return match


@contextmanager
def running_node(spool, destination, *arguments):
    options = ["--spool", spool, "--to", f"PACS@127.0.0.1:{destination}", "--port", 0, "--device", "cpu"]
    command = [sys.executable, "-m", "radedge", "serve", *map(str, [*options, "--min-free", 1, *arguments])]
    with (log := spool.with_name("node.log")).open("wb") as file:
        process = subprocess.Popen(command, stderr=file)
    try:
        yield Node(process, log)
    finally:
        process.kill()
        process.wait()


def spooled(spool):
    """The state of each DICOM file. Unlike ``rglob``, ``os.walk`` allows a running node to move folders."""
    folders = (
        os.path.relpath(top, spool) for top, _, names in os.walk(spool) for n in names if n[-4:] == ".dcm"
    )
    return sorted(folder.partition("/")[0] for folder in folders)


def text_of(report):
    return " ".join(each.value for each in report.iterall() if each.keyword == "TextValue")


def instances_in(report, keyword):
    """The SOP Instance UIDs in one of a report's hierarchical sequences."""
    series = [each for study in report.get(keyword, ()) for each in study.ReferencedSeriesSequence]
    return [each.ReferencedSOPInstanceUID for one in series for each in one.ReferencedSOPSequence]


def predecessors(report):
    return instances_in(report, "PredecessorDocumentsSequence")


def current(reports):
    """Those that no other replaces."""
    replaced = {each for report in reports for each in predecessors(report)}
    return [report for report in reports if report.SOPInstanceUID not in replaced]
