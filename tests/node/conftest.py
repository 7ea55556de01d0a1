import threading
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from pydicom import dcmread

from radedge.archive.jobs import Done, RunConfig
from radedge.node.courier import CLASSES, Courier
from radedge.node.desk import Desk
from radedge.node.listener import Listener
from radedge.node.peers import Caller, Destination
from radedge.node.spool import Spool
from radedge.node.transfer import Room
from support.dicom import picture, write_ultrasound


class Clerk:
    """A worker with no model. It gives a bare object of each class, or else raises the next of ``faults``."""

    name = "the clerk"

    def __init__(self):
        self.jobs, self.faults = [], []

    def run(self, config, jobs, beat):
        (job,) = jobs
        self.jobs.append((job, [dcmread(file).get("InstanceNumber") for file in job.files]))
        if self.faults:
            raise self.faults.pop(0)
        names = []
        for number, (kind, sop_class) in enumerate(CLASSES.items()):
            result = dcmread(job.files[0], stop_before_pixels=True)
            result.SOPClassUID, result.Modality = sop_class, kind.upper()
            result.SOPInstanceUID = f"{result.SOPInstanceUID[:60]}.{number}"
            result.file_meta.TransferSyntaxUID = "1.2.840.10008.1.2.1"
            names.append(f"{job.id}-{kind}.dcm")
            result.save_as(Path(config.output, names[-1]), enforce_file_format=True)
        yield Done(job.id, [{"status": "ok", "dicom": names}])


class Parts:
    """A node's parts in this process, moved by hand."""

    def __init__(self, path, stack):
        self.path, self._stack, self.worker = path, stack, Clerk()
        self.spool = Spool(path)
        stack.callback(lambda: self.spool.close())

    def restart(self):
        self.spool.close()
        self.spool = Spool(self.path)

    def listen(self, *callers, commands=("classify", "screen"), largest=1 << 30, reserve=0, tls=None):
        room = Room(self.spool.scratch, largest, reserve)
        listener = Listener("RADEDGE", list(map(Caller.parse, callers)), commands, self.spool, room)
        return self._stack.enter_context(closing(listener)).open("127.0.0.1", 0, tls)

    def desk(self, command="classify", settle=0):
        output = str(self.spool.scratch / command)
        config = RunConfig(command, "", "", output, "", "cpu", "auto", None, {}, False, False, 1, True)
        return Desk(config, self.worker, self.spool, settle, threading.Event())

    def courier(self, port, kinds=CLASSES, tls=None):
        wanted = {CLASSES[kind] for kind in kinds}
        courier = Courier("RADEDGE", Destination("PACS", "127.0.0.1", port), tls, wanted, self.spool)
        return self._stack.enter_context(closing(courier))


@pytest.fixture
def parts(tmp_path):
    with ExitStack() as stack:
        yield Parts(tmp_path / "spool", stack)


@pytest.fixture
def image(tmp_path):
    def write(name="a", seed=0, **attributes):
        return write_ultrasound(tmp_path / f"{name}.dcm", picture(seed=seed), **attributes)

    return write
