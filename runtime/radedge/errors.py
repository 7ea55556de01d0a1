"""Errors that a user can act on. Each message gives the subject, the cause and the remedy."""

from typing import Literal

# An input whose frames differ takes the first of these that any has.
Status = Literal["failed", "ok", "declined", "skipped"]


class RadedgeError(Exception):
    """Base of every error that radedge raises on purpose."""


class UsageError(RadedgeError, ValueError):
    """An argument or option cannot be honoured."""


class InputError(RadedgeError, ValueError):
    """An image cannot be analysed. Other images still can."""

    status: Status = "failed"
    identity: tuple[str, str, str] = ("", "", "")
    """The patient, study and view, where discovery got as far as a header."""


class DeclinedError(InputError):
    """A picture is sound, but the model is not fit to judge it."""

    status = "declined"


class WrongKindError(InputError):
    """A file is not of the kind that the pipeline takes, such as a CT scan or a spreadsheet."""


class BlankFrameError(InputError):
    """A frame shows nothing, so it gets no verdict."""


class NonFiniteError(InputError):
    """The model overflowed on a frame, so it gets no verdict."""


class FileChangedError(InputError):
    """A file was changed, replaced or removed after its header was read. It can be read anew."""


class MachineError(RadedgeError):
    """Memory, a disk or a mount has failed. No input is at fault, so none may be recorded as failed."""


class BundleError(RadedgeError):
    """A bundle is missing, damaged or too new."""


class CheckpointError(RadedgeError):
    """A checkpoint cannot be turned into a bundle."""


class DeviceError(RadedgeError):
    """A device or an engine is missing, has failed, or gives wrong answers."""


class UnavailableError(DeviceError):
    """A device or a library is not installed, or does not suit this machine. Nothing is broken."""
