from contextlib import closing

import pytest

from radedge.cuda.gpu import Gpu
from support.places import on_gpu, real_gpu, simulated


@pytest.fixture(params=["kernels", "kernels-backwards", *on_gpu("gpu")])
def gpu(request):
    if request.param == "gpu":
        with closing(Gpu(real_gpu())) as gpu, gpu.in_use():
            yield gpu
    else:
        with simulated(request.param != "kernels") as device, closing(Gpu(device)) as gpu, gpu.in_use():
            yield gpu
