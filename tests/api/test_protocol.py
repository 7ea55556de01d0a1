import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from radedge.api import protocol
from radedge.errors import UsageError
from radedge.pipelines.dbt.tensors import DbtTensors
from radedge.pipelines.radformer.tensors import RadFormerTensors
from support.volumes import write_volume

MODEL = "demo-ultrasound"


@pytest.fixture
def client(rig):
    with closing(InferenceServerClient(rig.address)) as opened:
        yield opened


def tensor(name, values, binary=True):
    given = InferInput(name, list(values.shape), np_to_triton_dtype(values.dtype))
    return given.set_data_from_numpy(values, binary)


def line_of(answer):
    return json.loads(answer["outputs"][0]["data"][0])


def test_the_stock_client_gets_the_python_call_s_answer(client, model, scans):
    expected = model(scans[2])
    answer = client.infer(MODEL, [tensor("frame", scans[2][..., None])], request_id="7")
    for name in ("probabilities", "heat_map", "word_maps", "analysed_area"):
        assert np.array_equal(answer.as_numpy(name), getattr(expected, name)), name
    assert answer.as_numpy("label").tolist() == [expected.label.encode()]
    assert answer.as_numpy("roi").tolist() == list(expected.roi.box)
    assert answer.as_numpy("words").tolist() == [word.id for word in expected.words]
    assert json.loads(answer.as_numpy("result")[0]) == expected.to_dict() | {"source": "frame"}
    assert answer.get_response()["id"] == "7"
    assert answer.get_response()["parameters"]["notice"] == expected.provenance.notice

    metadata = client.get_model_metadata(MODEL)
    for declared, given in zip(metadata["outputs"], answer.get_response()["outputs"], strict=True):
        assert (declared["name"], declared["datatype"]) == (given["name"], given["datatype"])
        assert all(a in (-1, b) for a, b in zip(declared["shape"], given["shape"], strict=True))


def test_json_colour_compression_and_a_region_give_the_same(client, model, scans):
    expected, wanted = model(scans[1]), [InferRequestedOutput("probabilities", binary_data=False)]
    as_json = client.infer(MODEL, [tensor("frame", scans[1], binary=False)], outputs=wanted)
    assert as_json.get_response()["outputs"] == [
        {"name": "probabilities", "datatype": "FP32", "shape": [3], "data": expected.probabilities.tolist()}
    ]
    screen = np.dstack([np.pad(scans[1], 20, constant_values=90)] * 3)[None]
    region = tensor("region", np.array(expected.region, np.int32) + 20)
    within = client.infer(MODEL, [tensor("frame", screen), region], request_compression_algorithm="gzip")
    assert within.as_numpy("probabilities") == pytest.approx(expected.probabilities, abs=1e-5)
    assert (within.as_numpy("roi") - 20).tolist() == list(expected.roi.box)


def test_a_volume_gives_a_row_for_each_finding(rig, client, slices, tmp_path):
    (line,) = rig.analyse(write_volume(tmp_path / "volume.dcm", slices, laterality="R").read_bytes())
    answer = client.infer(
        "demo-dbt", [tensor("volume", slices), tensor("laterality", np.array(["R"], object))]
    )
    assert json.loads(answer.as_numpy("result")[0])["turned"]
    assert answer.as_numpy("boxes").tolist() == [finding["box"] for finding in line["findings"]] != []
    assert answer.as_numpy("scores").tolist() == [finding["score"] for finding in line["findings"]]
    assert len(answer.as_numpy("similarity_maps")) == len(line["findings"])


def test_a_frame_with_no_verdict_is_an_error_and_never_a_tensor(client):
    noise = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
    for pixels, message in (
        (noise, r"\[422\] declined: frame: "),
        (0 * noise, r"\[422\] failed: frame: the analysed area is blank"),
        (noise.transpose(2, 0, 1), r"\[400\] .* not uint8 H×W or H×W×3"),
        (noise.astype(np.float32), r"\[400\] The input frame must have the datatype UINT8"),
    ):
        with pytest.raises(InferenceServerException, match=message):
            client.infer(MODEL, [tensor("frame", pixels)])


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("demo-dbt", "1")
    assert not client.is_model_ready("demo-dbt", "2")
    assert not client.is_model_ready("other")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_config(MODEL)["input"][0]["data_type"] == "TYPE_UINT8"
    assert [each["name"] for each in client.get_model_repository_index()] == [MODEL, "demo-dbt"]


def test_concurrent_frames_are_batched_and_too_many_get_503(rig, model, scans):
    frames, alone = [scans[1], 0 * scans[1], *scans[2:5]], rig.metric("radedge_batch_size_bucket", le="2.0")
    batches = rig.metric("radedge_batch_size_count")
    with ThreadPoolExecutor(8) as pool:
        with rig.held(pool, scans[0]):
            futures = []
            for count, pixels in enumerate(frames, 1):
                futures.append(pool.submit(rig.infer, pixels))
                rig.until_waiting(count)
            assert rig.infer(scans[0])[0] == 503
            assert rig.request("GET", "/v2/health/ready")[0].status == 200
        answers = [future.result() for future in futures]
    assert [status for status, _ in answers] == [200, 422, 200, 200, 200]
    for pixels, (status, answer) in zip(frames, answers, strict=True):
        if status == 200:
            expected = model(pixels).to_dict()
            assert line_of(answer)["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-4)
            assert line_of(answer)["roi"] == expected["roi"]
    assert rig.metric("radedge_batch_size_count") - batches == 3
    assert rig.metric("radedge_batch_size_bucket", le="2.0") - alone == 2


def parse(header, data=b"", inputs=RadFormerTensors.inputs):
    text = json.dumps(header).encode()
    return protocol.parse(memoryview(text + data), str(len(text)), inputs, [protocol.RESULT])


@pytest.mark.parametrize("data", [[0, 256], [-1, 0], [0.5, 1], [True, 1], ["1", 1], [None, 1], [[1], 2], [1]])
def test_values_that_a_type_cannot_hold_are_refused(data):
    frame = {"name": "frame", "datatype": "UINT8", "shape": [1, 2]}
    assert parse({"inputs": [frame | {"data": [[3, 4.0]]}]}).tensors["frame"].tolist() == [[3, 4]]
    with pytest.raises(UsageError):
        parse({"inputs": [frame | {"data": data}]})


def test_any_mangled_request_is_parsed_or_refused():
    def mangled(node):
        if not (isinstance(node, dict | list) and node) or chance.random() < 0.15:
            return chance.choice([None, True, -1, 0, 3, 1 << 70, 1.5, "", "volume", [], [[]], {}, [1e999]])
        key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
        (node := node.copy())[key] = mangled(node[key])
        return node

    volume = {"name": "volume", "datatype": "UINT16", "shape": [1, 2], "parameters": {"binary_data_size": 4}}
    side = {"name": "laterality", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": 5}}
    header = {"id": "1", "inputs": [volume, side], "outputs": [{"name": "result", "parameters": {}}]}
    data, chance, parsed = b"\1\0\0\1\1\0\0\0L", random.Random(0), 0
    tensors = parse(header, data, DbtTensors.inputs).tensors
    assert {name: values.tolist() for name, values in tensors.items()} == {
        "volume": [[1, 256]],
        "laterality": ["L"],
    }
    for _ in range(2000):
        with suppress(UsageError):
            parse(mangled(header), chance.choice([data, chance.randbytes(9)]), DbtTensors.inputs)
            parsed += 1
    assert 0 < parsed < 1000
