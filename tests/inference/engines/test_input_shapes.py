"""The CPU engine's results equal torch's, regardless of earlier input shapes."""

from dataclasses import replace

import numpy as np
import pytest

import eyolox
from eyolox import Detector
from eyolox.inference.engines import onnx_operators
from eyolox.inference.engines.protocol import Thresholds
from tests.inference.support import (
    SMALL_ARCHITECTURE,
    assert_every_anchor_matches,
    build_random_network,
    make_blob_image,
    save_random_checkpoint,
)
from tests.released.test_stored_files import extract_release

NO_FILTERING = Thresholds(conf=0, nms=1, max_detections=10_000)


def assert_matches_torch(path, network, sizes_hw):
    engine = Detector(path, device="cpu", precision="fp32").engine
    for seed, size_hw in enumerate(sizes_hw):
        image = make_blob_image(size_hw, seed)
        actual = np.column_stack(engine(image[None], NO_FILTERING)[:3])
        assert_every_anchor_matches(actual, network, image)
    engine.wait_for_compilation()


@pytest.mark.parametrize("first_hw", [(32, 32), (32, 64), (64, 32), (64, 64), (32, 640)])
def test_results_do_not_depend_on_earlier_shapes(random_checkpoint, first_hw):
    sizes_hw = 32 * np.random.default_rng(first_hw).integers(1, 6, (3, 2))
    sizes_hw = [first_hw, (96, 128), *map(tuple, sizes_hw), (32, 32), (96, 128)]
    assert_matches_torch(random_checkpoint, build_random_network(), sizes_hw)


def test_stored_export_is_correct_after_the_smallest_input(tmp_path):
    release_directory = extract_release(2, tmp_path)
    network = eyolox.load_model(release_directory / "eyolox.pth")
    assert_matches_torch(
        release_directory / "eyolox.onnx", network, [(32, 32), (64, 64), (128, 128)]
    )


def test_attention_blocks_are_valid_for_smaller_inputs(tmp_path, monkeypatch):
    monkeypatch.setenv("EYOLOX_CACHE", str(tmp_path))
    monkeypatch.setattr(onnx_operators, "QUERIES_PER_BLOCK", 10)  # 5 blocks, and 2 on level 2
    architecture = replace(SMALL_ARCHITECTURE, cspsppf=False, cspd=False, simasff=False)
    checkpoint = save_random_checkpoint(tmp_path / "model.pth", architecture)
    sizes_hw = [(32, 64), (96, 128), (32, 32), (64, 96), (96, 128)]
    assert_matches_torch(checkpoint, build_random_network(architecture), sizes_hw)
