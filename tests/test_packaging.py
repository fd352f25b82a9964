"""The wheel contains a patched YOLOX, and an unpatched one is never used silently."""

import ast
import os
import shutil
import subprocess
import sys
from importlib.metadata import PathDistribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import eyolox
import setup
from eyolox.cli.main import main
from tests.prediction.test_predict import decode_video, make_moving_scene, write_video

CHECKOUT = Path(__file__).parents[1]


def run_build_backend(source, build_type, output_directory):
    """Call the build backend, as pip does."""
    code = f"from setuptools.build_meta import *; build_{build_type}({str(output_directory)!r})"
    return subprocess.run([sys.executable, "-c", code], cwd=source, capture_output=True, text=True)


def build_and_unpack(source, build_type, directory):
    result = run_build_backend(source, build_type, directory / "dist")
    assert result.returncode == 0, result.stderr
    (file,) = (directory / "dist").iterdir()
    shutil.unpack_archive(file, directory / build_type, "gztar" if build_type == "sdist" else "zip")
    return directory / build_type


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The project, unpacked from its sdist."""
    (directory,) = build_and_unpack(CHECKOUT, "sdist", tmp_path_factory.mktemp("sdist")).iterdir()
    assert not (directory / "eyolox/_upstream").exists()
    return directory


@pytest.fixture(scope="module")
def site_directory(source, tmp_path_factory):
    return build_and_unpack(source, "wheel", tmp_path_factory.mktemp("site"))


def run_python(site_directory, code, cwd):
    """Run with only the wheel installed."""
    setup_code = f"import site; site.addsitedir({str(site_directory)!r})\n"
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command = [sys.executable, "-S", "-c", setup_code + code]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


def test_wheel_bundles_patched_yolox_inside_the_package(site_directory):
    top_level = {
        path.name for path in site_directory.iterdir() if not path.name.endswith(".dist-info")
    }
    assert top_level == {"eyolox", setup.PTH_NAME}
    bundled_directory = site_directory / "eyolox/_upstream"
    for name in ("LICENSE", "NOTICE", "tools/demo.py", "exps/default/yolox_s.py"):
        assert (bundled_directory / name).is_file()
    assert (site_directory / "eyolox/_exps/ablation/table2_a.py").is_file()
    assert "def forward_backward" in (bundled_directory / "yolox/core/trainer.py").read_text()


def test_user_yolox_takes_precedence_until_activate(site_directory, tmp_path):
    print_path = "import yolox; print(yolox.__file__)"
    assert str(site_directory) in run_python(site_directory, print_path, tmp_path).stdout
    (tmp_path / "yolox").mkdir()
    (tmp_path / "yolox/__init__.py").touch()
    assert str(tmp_path) in run_python(site_directory, print_path, tmp_path).stdout
    activate = "import eyolox.upstream; eyolox.upstream.activate()\n"
    assert str(site_directory) in run_python(site_directory, activate + print_path, tmp_path).stdout
    assert (
        "Another YOLOX" in run_python(site_directory, f"{print_path}\n{activate}", tmp_path).stderr
    )


def test_checkout_with_changed_patches_is_rejected(site_directory, source, tmp_path):
    checkout = shutil.copytree(source, tmp_path / "checkout")
    assert run_python(site_directory, "import yolox", checkout).returncode == 0
    patch = min((checkout / "patches").iterdir())
    patch.write_text(patch.read_text().replace("\n-  ", "\n-x "))
    assert (
        "lacks the current patches" in run_python(site_directory, "import yolox", checkout).stderr
    )
    for build_type in ("wheel", "editable"):
        result = run_build_backend(checkout, build_type, tmp_path)
        assert result.returncode and "does not apply" in result.stderr


def test_editable_install_builds_patched_yolox_in_the_checkout(source, tmp_path):
    ignore_function = shutil.ignore_patterns("_upstream", "build")
    checkout = shutil.copytree(source, tmp_path / "checkout", ignore=ignore_function)
    site_directory = build_and_unpack(checkout, "editable", tmp_path)
    result = run_python(site_directory, "import yolox; print(yolox.__file__)", tmp_path)
    assert str(checkout / "eyolox/_upstream") in result.stdout, result.stderr


def test_wheel_requirements_match_the_requirements_files(site_directory):
    requirements = PathDistribution(next(site_directory.glob("*.dist-info"))).requires
    assert {*map(Requirement, setup.read_requirements())} == {
        Requirement(r) for r in requirements if ";" not in r
    }
    assert any(line.startswith("torch") for line in requirements)


def collect_distributions(lines, distributions):
    for requirement in map(Requirement, lines):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            dependency = distribution(requirement.name)
            if distributions.setdefault(dependency.name, dependency) is dependency:
                collect_distributions(dependency.requires or (), distributions)
    return distributions


@pytest.mark.posix
def test_runtime_install_is_small_and_runs_exports(
    source, color_export, color_checkpoint, shapes, tmp_path, monkeypatch
):
    monkeypatch.setenv("EYOLOX_INSTALL", "runtime")
    site_directory = build_and_unpack(source, "wheel", tmp_path)
    dependencies = collect_distributions(
        PathDistribution(next(site_directory.glob("*.dist-info"))).requires, {}
    )
    files = [
        file for package in dependencies.values() for file in package.files if file.parts[0] != ".."
    ]
    files = [file for file in files if file.suffix != ".pyc"]  # as with --no-compile
    assert (
        "torch" not in dependencies and sum(file.locate().stat().st_size for file in files) < 800e6
    )
    for top_level, file in {file.parts[0]: file for file in files}.items():
        (site_directory / top_level).symlink_to(file.dist.locate_file(top_level))
    write_video(tmp_path / "a.mp4", [make_moving_scene(0), make_moving_scene(1)])
    code = f"""
from eyolox.cli.main import main
model, checkpoint, data = {[*map(str, (color_export, color_checkpoint, shapes))]}
assert main(["predict", "-c", model, "a.mp4", data + "/val2017", "--tile"]) == 0
assert main(["info", "-c", model]) == main(["check", data]) == 0
assert main(["eval", "-c", model, "--data", data, "--names", "circle,square"]) == 0
for command in (["train"], ["export", "-c", checkpoint], ["predict", "-c", checkpoint, "a.mp4"]):
    assert main(command) == 1
"""
    result = run_python(site_directory, code, tmp_path)
    assert result.returncode == 0 and result.stderr.count("needs torch") == 3, result.stderr
    assert len(decode_video(next(tmp_path.glob("YOLOX_outputs/predict/**/a.mp4")))) == 2


def test_public_names_are_visible_to_type_checkers(site_directory, capsys):
    assert (site_directory / "eyolox/py.typed").is_file()
    assert PathDistribution(next(site_directory.glob("*.dist-info"))).version == eyolox.__version__
    imports = ast.walk(ast.parse((site_directory / "eyolox/__init__.py").read_text()))
    modules = {node.names[0].name: node.module for node in imports if type(node) is ast.ImportFrom}
    for name in eyolox.__all__:
        assert modules[name] == getattr(eyolox, name).__module__ and name in dir(eyolox)
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"eyolox {eyolox.__version__}\n"


def test_archive_with_wrong_checksum_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "yolox-0.3.0.tar.gz").write_bytes(b"something else")
    monkeypatch.setenv("EYOLOX_YOLOX_SDIST", str(tmp_path / "yolox-0.3.0.tar.gz"))
    with pytest.raises(RuntimeError, match="SHA-256"):
        setup.fetch_release(tmp_path)
