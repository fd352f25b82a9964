"""The commands and snippets in the manual run, on tiny models and generated data."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import av
import cv2
import pytest
import timm
from timm import create_model
from torch.distributed.run import get_args_parser as get_torchrun_parser

import eyolox
from eyolox.cli.main import main
from eyolox.filesystem import get_cache_directory
from eyolox.models import ARCHITECTURES
from eyolox.training.options import parse_train_options
from eyolox.upstream.checkpoints import write_checkpoint
from tests.training.support import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
# These install, build or benchmark the project, which `make test` and tests/test_packaging.py do.
SETUP_COMMAND = re.compile(
    r"(\S+ )?(pip install |python[\d.]* -m (venv|benchmarks)|source |make |\.\./)"
)
CAMERA_SOURCE = re.compile(r"onnx 0$|rtsp:")  # tests/sources and tests/prediction run these
SUBSTITUTIONS = {
    r"--seeds \d": "--seeds 1",
    r"--table 1": "exps/ablation/table1_2_no_panet.py",
    r"--steps \d+": "--steps 2 --size 64",
    r"--int8": "--int8 --max-drop 1",  # since the model has no AP to lose
}
TINY_OVERRIDES = "width", "0.125", "depthwise", "False", "random_size", "(2,2)"
TINY_OPTIONS = {
    "epochs": 1,
    "size": 64,
    "batch_size": 12,
    "devices": 1,
    "pretrained": "none",
    **dict.fromkeys(("device", "num_machines", "dist_url")),
}
SLURM_VARIABLES = {
    "SLURM_ARRAY_TASK_ID": "2",
    "SLURM_JOB_NODELIST": "127.0.0.1",
    "SLURM_NNODES": "1",
    "SLURM_GPUS_ON_NODE": "1",
}


def iter_examples(page):
    """Yield the language and text of each Python snippet, script and command, in order."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
    for language, block in blocks:
        if language == "sh":
            for line in block.replace("\\\n", " ").splitlines():
                if command := re.sub(r"(^|\s+)#.*", "", line):
                    yield language, command
        elif language in ("python", "bash"):
            yield language, block


@pytest.fixture(scope="module")
def tiny_training():
    """Shorten every run, and give all sizes one architecture so that they share ONNX templates."""

    def parse_tiny_options(**options):
        overrides = [*(options.get("overrides") or ()), *TINY_OVERRIDES]
        return parse_train_options(**options | TINY_OPTIONS | {"overrides": overrides})

    with pytest.MonkeyPatch.context() as patch:
        for module in ("training.api", "comparison.runner"):
            patch.setattr(f"eyolox.{module}.parse_train_options", parse_tiny_options)
        patch.setattr("eyolox.exp.base.get_default_input_size", lambda _: (64, 64))
        for family in ("eyolox", "yolox"):
            architecture = replace(ARCHITECTURES[f"{family}-s"], width=0.125)
            for size in ("s", "nano"):
                patch.setitem(ARCHITECTURES, f"{family}-{size}", architecture)
        yield


@pytest.fixture(scope="module")
def cache_directory(tiny_training, tmp_path_factory):
    """A cache with the session's ONNX templates, and random weights as the official downloads."""
    directory = tmp_path_factory.mktemp("cache")
    (shared_graphs := get_cache_directory("graphs")).mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # Windows may forbid symbolic links
        (directory / "graphs").symlink_to(shared_graphs, target_is_directory=True)
    weights = ARCHITECTURES["yolox-s"].build(80).state_dict()
    write_checkpoint(weights, [directory / f"weights/yolox_{size}.pth" for size in ("s", "nano")])
    return directory


@pytest.fixture(scope="module")
def example_files(tiny_training, shapes, color_export, tmp_path_factory):
    """A directory with the files that the manual assumes."""
    directory = tmp_path_factory.mktemp("examples")
    shutil.copytree(CHECKOUT / "exps", directory / "exps")
    dataset = shutil.copytree(shapes, directory / "my_set")
    for pattern in ("annotations/instances_{}2017.json", "{}2017"):
        source, target = (dataset / pattern.format(split) for split in ("val", "test"))
        source.copy(target)
    for name in ("aquarium", "other_set", "datasets/COCO"):
        shutil.copytree(dataset, directory / name)
    image = cv2.imread(str(min(shapes.glob("val2017/*"))))
    for name in ("photo.jpg", "photos/a.jpg", "scans/old/a.tif", "unlabelled/a.png"):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(directory / name), image)
    with av.open(directory / "traffic.mp4", "w") as video:
        stream = video.add_stream("mpeg4", width=64, height=64)
        video.mux([*stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")), *stream.encode()])
    run = eyolox.train(shapes, "eyolox-s", out=tmp_path_factory.mktemp("run"))
    shutil.copy(run.best, directory)
    shutil.copy(color_export, directory / "model.onnx")
    return directory


@pytest.fixture(scope="module")
def completed_commands():
    """The working directory of each command that has run, for pages that repeat it."""
    return {}


def make_page_param(page):
    needs_bash = any(language == "bash" for language, _ in iter_examples(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.posix] * needs_bash)


@pytest.mark.parametrize("page", [make_page_param(p) for p in PAGES if any(iter_examples(p))])
def test_examples_run(
    page, example_files, cache_directory, completed_commands, tmp_path, monkeypatch
):
    monkeypatch.chdir(directory := shutil.copytree(example_files, tmp_path / "project"))
    monkeypatch.setenv("EYOLOX_CACHE", str(cache_directory))
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr(
        timm, "create_model", lambda name, _, **options: create_model(name, **options)
    )
    namespace = {"__name__": "__main__"}
    for language, text in iter_examples(page):
        if language == "bash":
            run_command(capture_srun_command(text), monkeypatch)
        elif language == "sh" and SETUP_COMMAND.match(text):
            check_setup_command(text)
        elif language == "sh" and completed_commands.get(text, directory) != directory:
            shutil.copytree(completed_commands[text], directory, dirs_exist_ok=True)
        elif language == "sh":
            run_command(text, monkeypatch)
            completed_commands[text] = directory
        elif file_header := re.match(r"# (\w+\.py)\n", text):
            Path(file_header[1]).write_text(text, "utf-8")
        elif not CAMERA_SOURCE.search(text):
            exec(text, namespace)


def check_setup_command(command):
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]
    assert {*re.findall(r"\.\[(\w+)]", command)} <= project["optional-dependencies"].keys()
    for target in re.findall(r"^make (\w+)", command):
        assert f"\n{target}:" in (CHECKOUT / "Makefile").read_text()


def run_command(command, monkeypatch):
    for pattern, replacement in SUBSTITUTIONS.items():
        command = re.sub(pattern, replacement, command)
    program, *arguments = [
        str(path) for token in shlex.split(command) for path in expand_glob(token)
    ]
    with monkeypatch.context() as patch:
        if CAMERA_SOURCE.search(command):
            patch.setattr("eyolox.cli.predict.run", lambda _: None)
        patch.setattr("sys.argv", arguments[arguments[0] == "-m" :])
        try:
            match program, arguments:
                case "eyolox", _:
                    sys.exit(main(arguments))
                case "python", ["-m", module, *_]:
                    import_module(module).main()
                case "python", [script, *_]:
                    runpy.run_path(str(CHECKOUT / script), run_name="__main__")
                case "torchrun", _:  # tests/distributed runs torchrun itself
                    launch = get_torchrun_parser().parse_args(arguments)
                    assert launch.module and launch.training_script == "eyolox"
                    sys.exit(main(launch.training_script_args))
                case _:
                    pytest.fail(f"run_command has no case for: {command}")
        except SystemExit as system_exit:
            assert not system_exit.code, command


def capture_srun_command(script):
    """Run a Slurm script as on one node, and return the command that it passes to `srun`."""
    stubs = 'scontrol() { echo "$3"; }; srun() { printf "%q " "$@"; }\n'
    command = ["bash", "-c", stubs + script]
    return subprocess.check_output(command, env=os.environ | SLURM_VARIABLES, text=True)


def expand_glob(argument):
    """Expand a pattern in `exps/` to its first match."""
    return sorted(Path().glob(argument))[:1] if argument.startswith("exps/") else [argument]


@pytest.mark.parametrize("page", [*PAGES, CHECKOUT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.name)
def test_page_is_named_after_its_title_and_listed_in_the_readme(page):
    title = page.read_text("utf-8").partition("\n")[0].removeprefix("# ")
    assert title.lower().replace(" ", "-") == page.stem
    assert f"](docs/{page.name})" in PAGES[0].read_text("utf-8").partition("## Manual")[2]


def test_every_patch_starts_with_its_reason():
    reasons = [path.read_text("utf-8").partition("--- ")[0] for path in CHECKOUT.glob("patches/*")]
    assert reasons and all(len(reason.split()) > 3 for reason in reasons)
