import shutil
from functools import cache

import numpy as np
import pytest
from PIL import Image

from support.shared import ROOT
from support.variants import lowered


@pytest.fixture(scope="session")
def variant_of(tmp_path_factory):
    return cache(lambda bundle, precision: lowered(bundle, precision, tmp_path_factory.mktemp(precision)))


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    from radedge_build.train.phantoms import write_ultrasound

    write_ultrasound(folder := tmp_path_factory.mktemp("scans"), 58, seed=7)
    return folder


@pytest.fixture(scope="session")
def slices(tmp_path_factory):
    """Phantom slices through lesions, in a folder for each class."""
    from radedge.phantoms import breast

    folder, random = tmp_path_factory.mktemp("slices"), np.random.default_rng(7)
    for number, label in enumerate(["cancer", "benign"] * 4):
        volume, lesions = breast.volume(random, [label] * 3, "L")
        (folder / label).mkdir(exist_ok=True)
        for index in {lesion.slice + step for lesion in lesions for step in (0, 1)}:
            Image.fromarray(volume[index]).save(folder / label / f"{number}-{index}.png", compress_level=1)
    return folder


@pytest.fixture
def demo(tmp_path):
    return shutil.copytree(ROOT / "engines/demo-ultrasound", tmp_path / "demo")


@pytest.fixture
def demo_dbt(tmp_path):
    return shutil.copytree(ROOT / "engines/demo-dbt", tmp_path / "demo-dbt")


@pytest.fixture
def small(small_bundle, tmp_path):
    return shutil.copytree(small_bundle, tmp_path / "small")
