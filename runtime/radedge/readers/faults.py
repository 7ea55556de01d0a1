"""The readers' limits, and errors that name the file and say whether it or the machine is at fault."""

from __future__ import annotations

import errno
import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from radedge.core.frames import MAX_FRAMES, MAX_PIXELS, MAX_SIDE, past_limits
from radedge.core.volumes import MAX_SLICE_PIXELS, MAX_SLICE_SIDE, MAX_SLICES
from radedge.errors import InputError, MachineError

# With no handler at all, logging prints these libraries' complaints to stderr.
for _library in ("PIL", "imagecodecs", "tifffile"):
    logging.getLogger(_library).addHandler(logging.NullHandler())

MAX_PICTURE_BYTES = 1 << 30  # The most pixels, in 16-bit RGBA, take 800 MB.

REMEDY = "Give an image such as PNG or JPEG, a clip such as MP4 or AVI, or an ultrasound DICOM file."
SCREEN_REMEDY = "Give it to `radedge screen`, or to a DBT model."
VOLUME_REMEDY = "Give a Breast Tomosynthesis DICOM file, a folder of its slices, or one slice as PNG or JPEG."

# What can be wrong with a path. The system's other errors are the machine's.
_PATH_REMEDIES = {
    **dict.fromkeys(
        [errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG], "Check the path."
    ),
    **dict.fromkeys([errno.EACCES, errno.EPERM], "Check its permissions."),
}
# Pillow's errors about bad data have no number, and a bad offset makes seek() give these.
_BAD_DATA = (None, errno.EINVAL, errno.EOVERFLOW)
# How libraries say that memory ran out, where they do not raise MemoryError.
_NO_MEMORY = re.compile(
    r"(out of|insufficient|not enough) memory|MEM_ERROR|(unable to|failed to|cannot) allocate"
    r"|bad_alloc|can't start new thread|failed to map segment",
    re.I,
)


class _Quiet:
    """Mutes library warnings, which can quote a header, while any thread is reading.

    ``catch_warnings`` swaps process-wide state, so overlapping threads must share one use of it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings(
                    "ignore", module=r"(PIL|pydicom|imagecodecs|tifffile|radedge\.readers)\b"
                )
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


quiet = _Quiet()


def damaged(cause: str) -> InputError:
    return InputError(f"{cause}. Copy or export the file again.")


def too_large(size: str) -> InputError:
    return InputError(
        f"the image is {size} pixels, over the limit of {MAX_SIDE:,} a side and {MAX_PIXELS:,} in all. "
        "Crop it or scale it down."
    )


def check_size(width: int, height: int) -> None:
    if min(width, height) < 1:
        raise damaged(f"the header gives a size of {width}×{height} pixels")
    if past_limits(width, height):
        raise too_large(f"{width}×{height}")


def check_count(frames: int) -> None:
    if frames < 1:
        raise damaged("the file has no frames")
    if frames > MAX_FRAMES:
        raise InputError(f"the file has more frames than the limit of {MAX_FRAMES:,}. Split it.")


def check_bytes(size: int) -> None:
    """Of one picture as it is stored, which is read whole."""
    if size > MAX_PICTURE_BYTES:
        raise damaged(f"one picture takes {size:,} bytes, over the limit of {MAX_PICTURE_BYTES >> 30} GiB")


def check_volume(slices: int, width: int, height: int) -> None:
    if slices > MAX_SLICES:
        raise InputError(
            f"the volume has {slices:,} slices, over the limit of {MAX_SLICES:,}. Give one view at a time."
        )
    if max(width, height) > MAX_SLICE_SIDE or width * height > MAX_SLICE_PIXELS:
        raise InputError(
            f"slices are {width}×{height} pixels, over the limit of {MAX_SLICE_SIDE:,} a side and "
            f"{MAX_SLICE_PIXELS:,} in all. Scale them down."
        )


@contextmanager
def reading_frame(source: str, index: int) -> Iterator[None]:
    """``reading``, with the frame's number in every error."""
    with reading(f"{source}: frame {index}", "the pixel data"):
        yield


@contextmanager
def reading(source: str, subject: str = "the file") -> Iterator[None]:
    """Put ``source`` before each ``InputError``, and turn any other error into one or a ``MachineError``.

    Parsers fail on bad bytes in every possible way. Their own words are dropped, from tracebacks too,
    because they can quote a patient's name.
    """
    try:
        with quiet:
            yield
    except InputError as error:
        raise type(error)(f"{source}: {error}") from None
    except MachineError:
        raise
    except Exception as error:
        raise _translated(source, subject, error) from None


def is_out_of_memory(error: BaseException) -> bool:
    """Each library has its own error for it."""
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def _translated(source: str, subject: str, error: BaseException | None) -> InputError | MachineError:
    while error:  # Libraries wrap the errors that they meet.
        if is_out_of_memory(error):
            return MachineError(f"{source}: memory ran out while reading it. Free some, and run again.")
        if isinstance(error, ImportError):
            return MachineError(
                f"{source}: reading it needs {error.name or 'a library'}, which cannot be loaded. Check that "
                "memory is free, or reinstall radedge with its dependencies."
            )
        if isinstance(error, OSError) and error.errno not in _BAD_DATA:
            if remedy := _PATH_REMEDIES.get(error.errno or 0):
                return InputError(f"{source}: cannot be read ({error.strerror}). {remedy}")
            return MachineError(
                f"{source}: the system failed to read it ({error.strerror}). Check the disk, the mount and "
                "the machine's limits, and run again."
            )
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return damaged(f"{source}: {subject} is truncated or corrupt")
