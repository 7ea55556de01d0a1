import base64
import gzip
import io
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from urllib3 import encode_multipart_formdata

from radedge.api import server
from radedge.phantoms import ultrasound
from radedge.phantoms.dicom import write_cine
from support.shared import ROOT
from support.uploads import Crashing
from support.volumes import write_series, write_volume

NAME = "Patient-Name"


def content_of(url):
    return io.BytesIO(base64.b64decode(url.partition(";base64,")[2]))


def as_form(paths):
    body, kind = encode_multipart_formdata([("file", (f"{NAME}.dcm", path.read_bytes())) for path in paths])
    return {"body": body, "Content_Type": kind}


def lines_of(cli, command, bundle, path):
    output = path.with_name("run")
    cli(
        command,
        ROOT / "engines" / bundle,
        path,
        "-o",
        output,
        "--workers=0",
        "--precision=fp32",
        "--device=cpu",
    )
    lines = map(json.loads, (output / "results.jsonl").read_text().splitlines())
    return [line | {"source": "upload"} for line in lines], output


def without(lines, *keys):
    return [{key: value for key, value in line.items() if key not in keys} for line in lines]


def test_a_cine_gets_the_lines_of_classify_with_its_picture_and_arrays(rig, cli, tmp_path):
    frames = [pixels for pixels, _ in ultrasound.sweep(np.random.default_rng(0), "malignant", 3)]
    write_cine(cine := tmp_path / "cine.dcm", frames)
    expected, output = lines_of(cli, "classify", "demo-ultrasound", cine)
    assert [line["status"] for line in expected] == ["ok"] * 3
    assert rig.analyse(cine.read_bytes()) == without(expected, "picture", "review")

    lines = rig.analyse(cine.read_bytes(), "pictures=true&arrays=1")
    (pictured,) = (line for line in lines if "picture" in line)
    assert pictured["decides"]
    assert (
        Image.open(content_of(pictured["picture"])).size == Image.open(output / expected[0]["picture"]).size
    )
    for line in lines:
        assert np.load(content_of(line["arrays"]))["box"].tolist() == line["roi"]["box"]
    assert not list(rig.uploads.iterdir())


def test_a_volume_gets_the_line_of_screen_as_one_file_or_as_a_series(rig, cli, slices, tmp_path):
    volume = write_volume(tmp_path / "volume.dcm", slices)
    expected, _ = lines_of(cli, "screen", "demo-dbt", volume)
    assert expected[0]["findings"]
    (line,) = rig.analyse(volume.read_bytes(), "pictures")
    assert without([line], "pictures") == without(expected, "pictures", "review")
    assert {Image.open(content_of(url)).format for url in line["pictures"]} == {"PNG"}

    paths = write_series(tmp_path / "series", slices, ImagesInAcquisition=3)
    (joined,) = rig.analyse(**as_form(paths[::-1]))
    assert joined["findings"] == line["findings"]
    assert joined["source"] == "upload-3"
    (short,) = rig.analyse(**as_form(paths[:2]))
    assert short["reason"].startswith("upload-1: the series has 2 of its 3 slices")
    assert "a single slice" in rig.analyse(paths[1].read_bytes())[0]["notes"][0]


def test_view_stands_in_for_the_file_paths_table(rig, slices, tmp_path):
    volume = write_volume(tmp_path / "volume.dcm", slices[1:2], laterality=None, view=None)
    (line,) = rig.analyse(volume.read_bytes(), "view=RMLO")
    assert line["view"] == "rmlo"
    assert line["turned"]
    other = write_volume(tmp_path / "other.dcm", slices[:2])
    assert rig.post("/v1/analyse?view=lcc", **as_form([volume, other]))[0] == 400


def test_a_picture_goes_to_ultrasound_however_it_is_sent(rig, model, scans, png):
    expected = [model(scans[2]).to_dict() | {"source": "upload"}]
    content = png.read_bytes()
    assert rig.analyse(content, Content_Type="application/x-www-form-urlencoded") == expected  # As curl does.
    assert rig.analyse(iter([content[:100], content[100:]])) == expected  # In chunks.
    assert rig.analyse(gzip.compress(content), Content_Encoding="gzip") == expected
    assert rig.analyse(**as_form([png])) == expected


def test_what_cannot_be_judged_gets_a_line_and_no_name_is_told(rig, png, tmp_path, caplog, capfd):
    noise = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
    Image.fromarray(noise).save(photo := tmp_path / "photo.png")
    (text := tmp_path / "text").write_text(NAME)
    (cut := tmp_path / "cut").write_bytes(png.read_bytes()[:5000])
    lines = rig.analyse(**as_form([photo, text, png, cut]))
    assert [line["status"] for line in lines] == ["declined", "failed", "ok", "failed"]
    assert lines[1]["reason"].startswith("upload-2: this is a text file")
    assert "Give an image such as PNG" in rig.analyse(NAME)[0]["reason"]
    refusals = [
        rig.post(f"/v1/analyse?{query}", NAME)[1]["error"]
        for query in (NAME, f"model={NAME}", f"view={NAME}", f"pictures={NAME}")
    ]
    refusals += [rig.post(path, NAME)[1]["error"] for path in (f"/{NAME}", f"/v2/models/{NAME}/infer")]
    told = json.dumps([lines, refusals, caplog.text, *capfd.readouterr()])
    told += rig.request("GET", "/metrics")[1].decode()
    assert NAME not in told
    assert str(rig.uploads) not in told


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (b"", {}, 400),
        (b"--a\r\n\r\ncut short", {"Content_Type": "multipart/form-data; boundary=a"}, 400),
        (b"no boundary", {"Content_Type": "multipart/form-data"}, 400),
        (b"not gzip", {"Content_Encoding": "gzip"}, 400),
        (b"", {"Content_Length": str(1 << 40)}, 413),
        (gzip.compress(bytes(17 << 20), 1), {"Content_Encoding": "gzip"}, 413),
        (b"scan", {"Host": "rebound.example"}, 403),
        (b"scan", {"Origin": "http://other.example"}, 403),
    ],
    ids=["empty", "cut", "boundary", "encoding", "declared", "inflated", "host", "origin"],
)
def test_a_wrong_request_is_refused_and_leaves_nothing(rig, body, headers, status):
    assert rig.request("POST", "/v1/analyse", body, **headers)[0].status == status
    assert not list(rig.uploads.iterdir())


def test_unfinished_uploads_are_bounded_and_deleted(rig, png):
    head = f"POST /v1/analyse HTTP/1.1\r\nHost: localhost\r\nContent-Length: {rig.limits.size}\r\n\r\nstart"
    with socket.create_connection(("127.0.0.1", int(rig.address.split(":")[1]))) as slow:
        slow.sendall(head.encode())
        rig.until(lambda: list(rig.uploads.glob("*/upload*")))
        response, _ = rig.request("POST", "/v1/analyse", png.read_bytes())
        assert response.status == 503
        assert response.headers["Retry-After"] == "1"
    rig.until(lambda: not list(rig.uploads.iterdir()))
    assert rig.analyse(png.read_bytes())[0]["status"] == "ok"


def test_a_crash_in_a_decoder_costs_only_its_request(rig, scans, png, monkeypatch):
    monkeypatch.setattr(server, "Upload", Crashing)
    with ThreadPoolExecutor() as pool:
        before, (crashed,), after = pool.map(rig.analyse, [png.read_bytes(), b"crash", png.read_bytes()])
    assert crashed["status"] == "failed"
    assert crashed["reason"].startswith("upload: the worker crashed (Segmentation fault)")
    assert before[0]["status"] == "ok"
    assert after == before
    assert rig.infer(scans[0])[0] == 200
    assert rig.analyse(png.read_bytes()) == before
    assert rig.metric("radedge_worker_losses_total") == 1
    assert not list(rig.uploads.iterdir())
