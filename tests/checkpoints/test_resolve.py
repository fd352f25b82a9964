from pathlib import Path

import pytest

from eyolox.checkpoints import resolve
from eyolox.checkpoints.model_spec import ModelSpec, parse_model
from eyolox.errors import OptionError

EXP = object()


@pytest.mark.parametrize(
    ("file", "model", "expected_file", "expected_spec"),
    [
        (None, None, "cache/yolox-s", ModelSpec("yolox-s")),
        (None, "YOLOX_m", "cache/yolox-m", ModelSpec("yolox-m")),
        ("yolox-m", EXP, "cache/yolox-m", ModelSpec(exp=EXP)),
        ("a.pth", None, "a.pth", ModelSpec()),
        ("a.pth", "yolox-m", "a.pth", ModelSpec("yolox-m")),
        ("a.pth", "exp.py", "a.pth", ModelSpec(exp_file=Path("exp.py").resolve())),
    ],
)
def test_arguments_resolve_to_a_file_and_a_spec(
    monkeypatch, file, model, expected_file, expected_spec
):
    monkeypatch.setattr(resolve, "get_official_checkpoint", lambda name: Path("cache", name))
    for source in (model, parse_model(model)):
        assert resolve.resolve_checkpoint(file, source) == (Path(expected_file), expected_spec)


@pytest.mark.parametrize("model", ["exp.py", EXP])
def test_exp_without_a_checkpoint_is_rejected(model):
    with pytest.raises(OptionError):
        resolve.resolve_checkpoint(None, model)
