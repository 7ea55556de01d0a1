"""Write small video files."""

import numpy as np
import pytest


def write_clip(path, frames, container="mp4", codec="libx264", muxing=None, prepare=None, **options):
    """H×W or H×W×3 frames, at 25 a second. ``options`` go to the encoder. Returns ``path``."""
    av = pytest.importorskip("av")
    with av.open(str(path), "w", container, container_options=muxing or {}) as file:
        usual = {"x265-params": "log-level=none:keyint=12"} if codec == "libx265" else {}
        stream = file.add_stream(codec, 25, options=usual | options)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.codec_context.thread_count = 1
        if prepare:
            prepare(stream)
        for pixels in frames:
            rgb = np.ascontiguousarray(np.broadcast_to(np.atleast_3d(pixels), (*pixels.shape[:2], 3)))
            file.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))
        file.mux(stream.encode(None))
    return path
