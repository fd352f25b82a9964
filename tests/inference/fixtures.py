import pytest

import eyolox
from eyolox.checkpoints.checkpoint import make_checkpoint_metadata
from eyolox.data.fingerprints import SplitFingerprints
from eyolox.upstream.checkpoints import write_checkpoint
from tests.inference import color_detector
from tests.inference.support import COLOR_CLASSES, save_random_checkpoint

FINGERPRINTS = SplitFingerprints(("a.jpg\t1",), ("A" * 86 + "==",))


@pytest.fixture(scope="session")
def random_checkpoint(tmp_path_factory):
    return save_random_checkpoint(
        tmp_path_factory.mktemp("random") / "random.pth", fingerprints=FINGERPRINTS
    )


@pytest.fixture(scope="session")
def color_checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("color_detector") / "color_detector.pth"
    metadata = make_checkpoint_metadata(None, COLOR_CLASSES, color_detector.Exp.test_size)
    write_checkpoint(
        {"model": color_detector.ColorDetector().state_dict(), "eyolox": metadata}, [path]
    )
    return path


@pytest.fixture(scope="session")
def color_export(color_checkpoint):
    return eyolox.export(color_checkpoint, model=color_detector.Exp(), dynamic=True)
