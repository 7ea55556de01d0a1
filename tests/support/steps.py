"""Runs one image step by name, on the host or as kernels, with NumPy arrays in and out."""

from contextlib import closing

import numpy as np

from radedge.cuda.gpu import Gpu
from radedge.cuda.staging import VIEW, Staging, Uploader
from radedge.pipelines.inputs import picture_of
from radedge.pipelines.radformer.cuda_steps import CudaSteps
from radedge.pipelines.radformer.host_steps import HostSteps
from radedge.pipelines.radformer.settings import Settings

_PICTURE = [((3, 224, 224), "f4")]
_OUTPUTS = {
    "flag_blank": [((1,), "i4")],
    "prepare_input": _PICTURE,
    "find_roi": [((7, 7), "f4"), ((5,), "i4")],
    "crop_release": _PICTURE,
    "crop_paper": _PICTURE,
    "top_words": [((3, 10), "i4"), ((3, 10), "f4"), ((3, 10, 24, 24), "f4")],
}


def run_step(device, name, *inputs, **settings):
    """``device`` is None for the host. An input is a batch: an array, or a list of frames."""
    batch, settings = len(inputs[0]), Settings(**settings)
    inputs = [[picture_of(f, 224) for f in value] if isinstance(value, list) else value for value in inputs]
    outputs = [np.zeros((batch, *shape), dtype) for shape, dtype in _OUTPUTS[name]]
    if device is None:
        getattr(HostSteps(settings), name)(*inputs, *outputs)
    else:
        with closing(Gpu(device)) as gpu, gpu.in_use():
            targets = [gpu.array(value.shape, value.dtype) for value in outputs]
            getattr(CudaSteps(settings, gpu, batch), name)(*(put(gpu, value) for value in inputs), *targets)
            outputs = [gpu.read(target) for target in targets]
    return outputs[0] if len(outputs) == 1 else outputs


def put(gpu, value):
    if isinstance(value, list):
        value = np.array([Staging(gpu).view_of(*picture, streaming=False) for picture in value], VIEW)
    array = gpu.array(value.shape, value.dtype)
    gpu.write(array, value)
    if value.dtype == VIEW:
        Uploader(gpu, array).run(array.address, with_pixels=True)
    return array


def to_bytes(image):
    """The H×W×3 bytes behind a normalised input. Fails unless each value is exactly some level's."""
    levels = Settings().levels
    planes = np.stack([np.searchsorted(table, plane) for table, plane in zip(levels, image, strict=True)])
    assert np.array_equal(np.take_along_axis(levels, planes.reshape(3, -1), 1).reshape(image.shape), image)
    return np.ascontiguousarray(planes.transpose(1, 2, 0), np.uint8)
