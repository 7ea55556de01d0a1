import hashlib
import shutil
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import pytest
from pydicom import dcmread, uid

from radedge.archive.jobs import Done, Loaded, RunConfig
from radedge.core.results import Provenance
from radedge.node.analyser import Analyser
from radedge.node.jobs import Instance
from radedge.node.scu import StoreSCU
from radedge.node.service import spool_instance
from radedge.node.spool import Spool
from radedge.pacs.base import CLASSES
from radedge.pacs.network import Caller, Peer
from radedge.pacs.scp import Limits, StoreSCP
from radedge.pipelines.base import SWITCHES, pipeline_for
from support.dicom import picture, write_ultrasound
from support.volumes import item

COMMANDS = "classify", "screen"
ORIGIN = Provenance("stand-in", "ab" * 32, "cpu", "openvino", "fp32", "reference")


class StandIn:
    """A worker with no model. It gives a bare object of each class, or else the next of ``faults``.

    A fault is an exception to raise, or a line's status and reason.
    """

    name = "the stand-in"

    def __init__(self):
        self.jobs, self.faults, self.options = [], [], []

    def load(self, config):
        return Loaded(config.options, ORIGIN.to_dict())

    def run(self, config, jobs, beat):
        (job,) = jobs
        sources = [dcmread(file) for file in job.files]
        self.jobs.append((job, [each.get("InstanceNumber") for each in sources]))
        self.options.append(config.options)
        if self.faults:
            if isinstance(fault := self.faults.pop(0), Exception):
                raise fault
            yield Done(job.id, [{"status": fault[0], "reason": f"{job.source}: {fault[1]}"}])
            return
        content = hashlib.sha256(b"".join(each.PixelData for each in sources)).hexdigest()
        names = []
        for kind in "sc", "pr", "sr":
            result = dcmread(job.source, stop_before_pixels=True)
            result.SOPClassUID, result.Modality = CLASSES[kind], kind.upper()
            result.SOPInstanceUID = uid.generate_uid(entropy_srcs=[kind, content, result.SOPInstanceUID])
            result.ImageComments = " ".join(each.SOPInstanceUID for each in sources)
            result.ContentSequence = [item(ContentSequence=[item(ContentSequence=[])])]
            result.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
            names.append(f"{job.id}-{kind}.dcm")
            result.save_as(Path(config.output, names[-1]), enforce_file_format=True)
        yield Done(job.id, [{"status": "ok", "dicom": names}])

    def close(self):
        pass


class Parts:
    """A node's parts in this process, moved by hand. Series settle at once, and are kept for an hour."""

    def __init__(self, path, stack):
        self.path, self._stack, self.worker = path, stack, StandIn()
        self.spool = Spool(path, 0, 3600)
        stack.callback(lambda: self.spool.close())

    def restart(self, settle=0):
        self.spool.close()
        self.spool = Spool(self.path, settle, 3600)

    def instance(self, file):
        return Instance.read(file, list(map(pipeline_for, COMMANDS)))

    def admit(self, *files):
        copies = (shutil.copy(file, self.spool.scratch / "arrived") for file in files)
        return [self.spool.admit(copy, self.instance(copy)) for copy in copies]

    def listen(self, *callers, commands=COMMANDS, largest=1 << 30, reserve=0, tls=None):
        limits, pipelines = Limits(self.spool.scratch, largest, reserve), list(map(pipeline_for, commands))
        scp = StoreSCP(
            "RADEDGE",
            list(map(Caller.parse, callers)),
            partial(spool_instance, self.spool, pipelines),
            limits,
        )
        return self._stack.enter_context(closing(scp)).open("127.0.0.1", 0, tls)

    def analyser(self, command="classify"):
        config = RunConfig(command, "", "", "", "", "cpu", "auto", options=SWITCHES, dicom=True)
        analyser = Analyser(config, lambda: self.worker, self.spool)
        analyser.load()
        return analyser

    def analyse(self):
        for analyser in map(self.analyser, COMMANDS):
            while analyser.step():
                pass

    def scu(self, port, kinds=CLASSES, tls=None):
        wanted = {CLASSES[kind] for kind in kinds}
        scu = StoreSCU("RADEDGE", Peer("PACS", "127.0.0.1", port), tls, wanted, self.spool)
        return self._stack.enter_context(closing(scu))

    def report_files(self):
        """Those in the outbox, oldest first."""
        files = sorted(self.path.glob("outbox/*/results/*"), key=lambda file: (file.parts[-3][-19:], file))
        return [file for file in files if dcmread(file).Modality == "SR"]

    def reports(self):
        return list(map(dcmread, self.report_files()))


@pytest.fixture
def parts(tmp_path):
    with ExitStack() as stack:
        yield Parts(tmp_path / "spool", stack)


@pytest.fixture
def image(tmp_path):
    def write(name="a", seed=0, **attributes):
        return write_ultrasound(tmp_path / f"{name}.dcm", picture(seed=seed), **attributes)

    return write
