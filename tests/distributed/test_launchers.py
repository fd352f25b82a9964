"""`-d 2`, torchrun and upstream's flags for several nodes. A node is a network namespace."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack

import pytest

from eyolox import EyoloxError
from eyolox.checkpoints.checkpoint import read_checkpoint
from eyolox.cli.main import main
from eyolox.errors import OptionError
from eyolox.models import Architecture
from eyolox.training.options import merge_options, parse_train_options
from tests.distributed.support import run_concurrently, run_in_subprocess
from tests.sources.servers import find_free_port
from tests.training.distillation.test_teacher import save_teacher
from tests.training.support import CHECKOUT, assert_same_weights, read_result_rows, train, write_exp

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ADDRESSES = "192.0.2.1", "192.0.2.2"
INJECT_SIGNALS = """
    def preprocess(self, inputs, targets, size):
        import os, signal, torch
        assert os.environ["NCCL_IB_HCA"] == "custom"
        self._step_count = getattr(self, "_step_count", 0) + 1
        position = self.neck, self._step_count
        if torch.distributed.get_rank() == 1 and os.path.exists("signal"):
            with open("signal") as file:
                name = file.read()
            if name == "SIGINT" and position == ("pafpn", 2):
                os.killpg(0, signal.SIGINT)
            if name == "SIGTERM" and position == ("eyolox", 2):
                os.kill(os.getppid(), signal.SIGTERM)
            if name == "SIGKILL" and position == ("eyolox", 5):
                os.remove("signal")
                os.kill(os.getpid(), signal.SIGKILL)
        return super().preprocess(inputs, targets, size)
"""
TRAIN_COMMAND = [
    *("eyolox", "train", "-f", "small.py", "--data", "data", "--recipe", "finetune"),
    *("--pretrained", "yolox.pth", "--out", "run", "-b", "4", "--epochs", "2", "--fp16", "--cache"),
]


@pytest.fixture(scope="module", autouse=True)
def custom_nccl_variable():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_IB_HCA", "custom")
        yield


def prepare_node_directory(directory, shapes, is_main_node):
    """Each node has its own copy of the Exp and the data. Only the main node has weights."""
    shutil.copytree(shapes, directory / "data")
    write_exp(directory, "data", INJECT_SIGNALS)
    if is_main_node:
        yolox = Architecture(width=0.125, neck="pafpn", head="yolox", cspsppf=False)
        save_teacher(directory / "yolox.pth", yolox)
    return directory


def assert_same_run_weights(actual_run, expected_run):
    for name in ("teacher/latest_ckpt.pth", "latest_ckpt.pth"):
        assert_same_weights(actual_run / name, expected_run / name)


def train_on_two_nodes(directories, *extra_flags):
    """Use upstream's flags, over loopback."""
    url = f"tcp://127.0.0.1:{find_free_port()}"
    command = [*TRAIN_COMMAND, *extra_flags, "-d", "1", "--num_machines", "2", "--dist-url", url]
    return run_concurrently(
        {path: [*command, "--machine_rank", rank] for rank, path in enumerate(directories)}
    )


@pytest.fixture(scope="module")
def reference_run(custom_nccl_variable, shapes, tmp_path_factory):
    """The directory of an uninterrupted two-stage run with `-d 2`."""
    directory = prepare_node_directory(tmp_path_factory.mktemp("reference"), shapes, True)
    status, _, stderr = run_in_subprocess(directory, [*TRAIN_COMMAND, "-d", "2"])
    assert status == 0 and "Stage 2 of 2" in stderr, stderr
    assert "No GPU found: running on the CPU, in 2 processes, without --fp16" in stderr
    return directory / "run"


@pytest.fixture
def node_directories(shapes, tmp_path):
    return [prepare_node_directory(tmp_path / name, shapes, name == "a") for name in "ab"]


@pytest.fixture
def namespace_prefixes(node_directories, tmp_path):
    """For each node, the command prefix that enters its network and hides the other's files."""
    names = [f"eyolox-{os.getpid()}-{rank}" for rank in (0, 1)]

    def run_ip(arguments, check=True):
        return subprocess.run(["ip", *arguments.split()], check=check, capture_output=True)

    with ExitStack() as stack:
        for name in names:
            if not shutil.which("ip") or run_ip(f"netns add {name}", check=False).returncode:
                is_required = os.environ.get("EYOLOX_REQUIRE_TEST_DATA") and os.geteuid() == 0
                fail_or_skip = pytest.fail if is_required else pytest.skip
                fail_or_skip("Creating network namespaces needs root and iproute2.")
            stack.callback(run_ip, f"netns delete {name}")
        run_ip(f"link add veth0 netns {names[0]} type veth peer name veth0 netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            run_ip(f"-n {name} address add {address}/24 dev veth0")
            run_ip(f"-n {name} link set veth0 up")
            run_ip(f"-n {name} link set lo up")
        script = (
            'mount -t tmpfs none "$0" && EYOLOX_CACHE="$PWD/cache" GLOO_SOCKET_IFNAME=veth0 '
            'exec "$@"'
        )
        yield [
            ["ip", "netns", "exec", name, "sh", "-c", script, hidden_directory]
            for name, hidden_directory in zip(names, node_directories[::-1], strict=True)
        ]


def test_batch_size_is_the_total_over_processes(reference_run):
    resume_state = read_checkpoint(reference_run / "latest_ckpt.pth").entries["resume"]
    assert resume_state["progress"]["steps_per_epoch"] == 12 // 4


@pytest.mark.posix
def test_torchrun_on_two_nodes_recovers_from_a_killed_worker(
    node_directories, namespace_prefixes, reference_run
):
    main_node, other_node = node_directories
    (other_node / "signal").write_text("SIGKILL")
    rendezvous = f"--nnodes 2 --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint {ADDRESSES[0]}"
    commands = {}
    for node, prefix, address in zip(node_directories, namespace_prefixes, ADDRESSES, strict=True):
        flags = f"{rendezvous}:29400 --local-addr {address} --rdzv-conf is_host={node == main_node}"
        commands[node] = [*prefix, *TORCHRUN, *flags.split(), "-m", *TRAIN_COMMAND]
    main_result, other_result = run_concurrently(commands)
    assert main_result.status == other_result.status == 0, main_result.stderr + other_result.stderr
    assert not (other_node / "signal").exists() and "Resuming" in main_result.stderr
    assert [run.name for run in main_node.glob("run*")] == ["run"]
    assert not list(other_node.glob("run*"))
    assert len(read_result_rows(main_node / "run")) == 2
    assert_same_run_weights(main_node / "run", reference_run)


@pytest.mark.posix
def test_run_interrupted_in_each_stage_resumes_exactly_on_two_nodes(
    node_directories, reference_run
):
    main_node, other_node = node_directories
    for signal_name, flags in (("SIGINT", ["-d", "2"]), ("SIGTERM", ["--resume"])):
        (main_node / "signal").write_text(signal_name)
        status, _, stderr = run_in_subprocess(main_node, [*TRAIN_COMMAND, *flags])
        assert status == 130 and "Traceback" not in stderr, stderr
    results = train_on_two_nodes(node_directories, "--resume")
    assert [result.status for result in results] == [0, 0], results
    assert_same_run_weights(main_node / "run", reference_run)
    assert not (other_node / "run").exists()


def test_nodes_with_different_labels_are_rejected(node_directories):
    label_path = node_directories[1] / "data/annotations/instances_train2017.json"
    labels = json.loads(label_path.read_text())
    del labels["annotations"][0]
    label_path.write_text(json.dumps(labels))
    for status, _, stderr in train_on_two_nodes(node_directories):
        assert status == 1 and "Process 1 has other images or labels" in stderr, stderr


@pytest.mark.posix
def test_evaluation_under_torchrun_reports_once(shapes, reference_run, tmp_path):
    launch_flags = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {find_free_port()}"
    command = [*TORCHRUN, *launch_flags.split(), CHECKOUT / "tools/eval.py", "-b", "2", "--json"]
    command += ["-f", write_exp(tmp_path, shapes), "-c", reference_run / "best_ckpt.pth"]
    status, stdout, stderr = run_in_subprocess(tmp_path, command)
    assert status == 0 and json.loads(stdout)["images"] == 5, stderr
    assert len(list(tmp_path.glob("YOLOX_outputs/eval*"))) == 1


def test_restart_resumes_the_same_run_without_a_restart_count(shapes, tmp_path, monkeypatch):
    def run_attempt(launch_name, **options):
        error_path = tmp_path / launch_name / "attempt_0/0/error.json"
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(error_path))
        monkeypatch.setattr("eyolox.distributed.torchrun._job_counts", Counter())  # a new process
        return train(exp_file, epochs=2, **options).folder

    exp_file = write_exp(tmp_path, shapes)
    run_a, run_b = (run_attempt(name, callbacks=[lambda _: True]) for name in "ab")
    assert run_attempt("a") == run_a != run_b
    assert (len(read_result_rows(run_a)), len(read_result_rows(run_b))) == (2, 1)
    shutil.rmtree(run_b)  # as on a node that did not have rank 0
    with pytest.raises(EyoloxError, match="rank 0 on another machine"):
        run_attempt("b")


def set_torchrun_environment(monkeypatch):
    for name, value in {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))


def test_tasks_that_would_each_start_a_run_are_rejected(shapes, tmp_path, monkeypatch, capsys):
    exp_file = write_exp(tmp_path, shapes)
    with pytest.raises(OptionError, match="need --num_machines"):
        train(exp_file, machine_rank=1)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    assert main(["train", "-f", str(exp_file)]) == main(["eval", "-f", str(exp_file)]) == 1
    assert capsys.readouterr().err.count("one of 8 tasks") == 2
    set_torchrun_environment(monkeypatch)
    with pytest.raises(OptionError, match="omit -d"):
        train(exp_file, devices=4)
    assert main(["compare", str(exp_file), "--out", str(tmp_path / "comparison")]) == 1
    assert "without torchrun" in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {exp_file.name}


def test_resume_under_torchrun_ignores_the_saved_devices(monkeypatch):
    set_torchrun_environment(monkeypatch)
    saved_options = parse_train_options(device="cuda:1", devices=1, epochs=7)
    resumed_options = merge_options(saved_options, parse_train_options(resume=True))
    assert (resumed_options.device, resumed_options.devices, resumed_options.epochs) == (
        None,
        None,
        7,
    )
