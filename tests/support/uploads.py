"""An upload whose decoder crashes. The worker process imports it from here."""

import os
import resource
import signal

from radedge.api.uploads import Upload


class Crashing(Upload):
    def __call__(self, *arguments):
        if self.files[0].read_bytes() == b"crash":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.kill(os.getpid(), signal.SIGSEGV)
        return super().__call__(*arguments)
