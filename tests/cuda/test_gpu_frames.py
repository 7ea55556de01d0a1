"""Frames that are already on the GPU."""

from contextlib import closing

import numpy as np
import pytest

import radedge
from radedge.cuda.arrays import LEGACY_STREAM
from radedge.cuda.gpu import Gpu
from radedge.errors import InputError
from support.models import assert_same, scan
from support.places import CUDA_PLACES, options_for, real_gpu
from support.variants import with_second_look


class Producer:
    """One device buffer that is rewritten on a stream of its own, and never waited for."""

    def __init__(self, gpu, stream):
        self._gpu, self._stream = gpu, stream
        self._buffer = gpu.array((1 << 20,), np.uint8)

    def show(self, pixels, select=lambda pixels: pixels):
        with self._gpu.in_use() as device:
            pinned = self._gpu.pinned(pixels.size)
            pinned[:] = pixels.ravel()
            device.upload(
                self._buffer.address, pinned.ctypes.data, pixels.size, self._stream or LEGACY_STREAM
            )
        view = select(pixels)
        self.__cuda_array_interface__ = {
            "shape": view.shape,
            "typestr": "|u1",
            "strides": None if view is pixels else view.strides,
            "data": (self._buffer.address + view.ctypes.data - pixels.ctypes.data, False),
            "stream": self._stream,
            "version": 3,
        }
        return self

    def synchronize(self):
        with self._gpu.in_use() as device:
            device.synchronize(self._stream or LEGACY_STREAM)


@pytest.fixture(params=CUDA_PLACES)
def model(request, small_bundle):
    with options_for(request.param) as options, radedge.load(small_bundle, **options) as model:
        yield model


@pytest.fixture(params=["own stream", "no stream named"])
def producer(request, model):
    with closing(Gpu(model.target.gpu)) as gpu:
        with gpu.in_use():
            made = Producer(gpu, gpu.stream if request.param == "own stream" else None)
        yield made


LAYOUTS = [
    (scan(0), lambda pixels: pixels),
    (scan(1, colour=True), lambda pixels: pixels),
    (scan(2, colour=True), lambda pixels: pixels[20:150, 200:10:-1, ::-1]),
    (scan(3, colour=True).transpose(2, 0, 1).copy(), lambda pixels: pixels.transpose(1, 2, 0)),
    (scan(4, colour=True), lambda pixels: pixels[:, :, 1:2]),
]


def test_a_call_waits_for_the_producers_stream(model, producer):
    for pixels, select in LAYOUTS:
        assert_same(model(producer.show(pixels, select)), model(select(pixels)))


@pytest.mark.parametrize("batch", [1, 2])
def test_a_producer_may_overwrite_a_streamed_frame(model, producer, batch):
    results = list(model.stream((producer.show(*layout) for layout in LAYOUTS), batch))
    for result, (pixels, select) in zip(results, LAYOUTS, strict=True):
        assert_same(result, model(select(pixels)), 1e-4)


def test_a_second_look_sees_a_streamed_frame_that_was_overwritten(model, producer, small_bundle):
    bundle = with_second_look(small_bundle, 1e9)
    with radedge.load(bundle, "cuda", "fp16", engine=model.provenance.engine, batch=2) as doubtful:
        results = list(doubtful.stream(producer.show(*layout) for layout in LAYOUTS))
    for result, (pixels, select) in zip(results, LAYOUTS, strict=True):
        assert_same(result, model(select(pixels)), 1e-5)


def test_a_producer_that_hides_its_stream_may_overwrite_too(model, producer):
    def like_pytorch():
        for layout in LAYOUTS:
            producer.show(*layout).__cuda_array_interface__["stream"] = None
            producer.synchronize()
            yield producer

    for result, (pixels, select) in zip(list(model.stream(like_pytorch(), 4)), LAYOUTS, strict=True):
        assert_same(result, model(select(pixels)), 1e-4)


def test_memory_that_is_not_on_this_gpu_is_refused(model, producer):
    pixels = scan()
    model(producer.show(pixels))
    producer.__cuda_array_interface__["data"] = pixels.ctypes.data, False
    with pytest.raises(InputError, match="not on GPU 0"):
        model(producer)


def test_a_model_on_the_cpu_refuses_them(producer, small_bundle):
    with radedge.load(small_bundle, "cpu") as model, pytest.raises(InputError, match="device='cuda'"):
        model(producer.show(scan()))


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy", "pycuda.gpuarray"])
def test_real_libraries_arrays(small_bundle, library):
    real_gpu()
    module, pixels = pytest.importorskip(library), scan(colour=True)
    if library == "pycuda.gpuarray":
        pytest.importorskip("pycuda.autoprimaryctx")
        array = module.to_gpu(pixels)
    else:
        array = module.asarray(pixels, **({"device": "cuda"} if library == "torch" else {}))
    with radedge.load(small_bundle, "cuda") as model:
        assert_same(model(array), model(pixels))
        assert_same(next(model.stream([array])), model(pixels))
