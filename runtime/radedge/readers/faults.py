"""Turn whatever goes wrong in a reader into an ``InputError`` that names the file."""

from __future__ import annotations

import errno
import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from radedge.errors import InputError
from radedge.frames import MAX_FRAMES, MAX_PIXELS, MAX_SIDE, past_limits
from radedge.volumes import MAX_SLICE_PIXELS, MAX_SLICE_SIDE, MAX_SLICES

# With no handler at all, logging prints these libraries' complaints to stderr.
logging.getLogger("PIL").addHandler(logging.NullHandler())
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())

MAX_PICTURE_BYTES = 1 << 30  # The most pixels, in 16-bit RGBA, take 800 MB.

_REMEDIES = {errno.ENOENT: "Check the path.", errno.EACCES: "Check its permissions."}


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
                warnings.filterwarnings("ignore", module=r"(PIL|pydicom|imagecodecs|radedge\.readers)\b")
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


def unreadable(source: str, error: OSError) -> InputError:
    remedy = _REMEDIES.get(error.errno or 0, "Check the path and the disk.")
    return InputError(f"{source}: cannot be read ({error.strerror}). {remedy}")


@contextmanager
def reading_frame(source: str, index: int) -> Iterator[None]:
    """``reading``, with the frame's number in every error."""
    with reading(f"{source}: frame {index}", "the pixel data"):
        yield


@contextmanager
def reading(source: str, subject: str = "the file") -> Iterator[None]:
    """Put ``source`` before each ``InputError``, and turn any other error into one.

    Parsers fail on bad bytes in every possible way. Their own words are dropped, from tracebacks too,
    because they can quote a patient's name.
    """
    try:
        with quiet:
            yield
    except InputError as error:
        raise type(error)(f"{source}: {error}") from None
    except ImportError as error:
        raise InputError(
            f"{source}: reading it needs {error.name}, which cannot be imported. Reinstall radedge with "
            "its dependencies."
        ) from None
    except Exception as error:
        # Pillow raises OSError for bad data too, and a bad offset makes seek() give EINVAL.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise unreadable(source, error) from None
        raise damaged(f"{source}: {subject} is truncated or corrupt") from None
