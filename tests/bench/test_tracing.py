import numpy as np
import pytest

import radedge
from radedge.execution.tracing import Trace
from support.models import scan
from support.places import CUDA_PLACES, options_for

STAGES = ["flag_blank", "prepare_input", "global", "find_roi", "crop_release", "local", "fusion", "top_words"]


@pytest.mark.parametrize("place", ["openvino", *CUDA_PLACES])
def test_a_trace_times_each_stage_and_changes_no_answer(small_bundle, place):
    trace = Trace()
    with options_for(place) as options, radedge.load(small_bundle, **options, as_published=True) as model:
        with trace.on():
            traced = [model(scan()) for _ in range(2)]
        plain = model(scan())
    assert [span.stage.name for span in trace.spans] == 2 * STAGES
    assert all(span.seconds > 0 for span in trace.spans)
    engines = {stage.name: dict(stage.inputs) for stage, _, _ in trace.spans if stage.inputs}
    assert (list(engines), engines["local"]) == (["global", "local", "fusion"], {"crop": (1, 3, 224, 224)})
    for result in traced:
        np.testing.assert_array_equal(result.word_maps, plain.word_maps)
