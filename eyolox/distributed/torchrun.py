"""The environment that a launcher such as torchrun gives its processes."""

import hashlib
import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from loguru import logger

from eyolox.distributed.options import LaunchOptions
from eyolox.errors import EyoloxError, OptionError
from eyolox.filesystem import write_atomically

_TASK_COUNT_VARIABLES = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "WORLD_SIZE")


class RankInfo(NamedTuple):
    """The position of a process in its job. The fields, upper-cased, are torchrun's variables."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int


def get_torchrun_rank_info() -> RankInfo | None:
    """Return None if no launcher has started this process."""
    values = [os.environ.get(name.upper(), "") for name in RankInfo._fields]
    return RankInfo(*map(int, values)) if all(values) else None


def is_multiprocess_launch() -> bool:
    return (rank_info := get_torchrun_rank_info()) is not None and rank_info.world_size > 1


def is_main_launch_process(options: LaunchOptions) -> bool:
    """Return whether this process configures the job and reports its result."""
    rank_info = get_torchrun_rank_info()
    return (rank_info.rank if rank_info else options.machine_rank) == 0


def validate_launch(options: LaunchOptions) -> None:
    """Reject conflicting launchers, and tasks that would each run the job independently."""
    if rank_info := get_torchrun_rank_info():
        if options.num_machines > 1 or options.devices not in (None, rank_info.local_world_size):
            raise OptionError(
                f"Under torchrun, omit -d and --num_machines; got devices={options.devices}, "
                f"num_machines={options.num_machines}. Use its --nproc-per-node and --nnodes."
            )
    elif (options.num_machines, options.machine_rank) == (1, 0):
        for name in _TASK_COUNT_VARIABLES:
            if (task_count := int(os.environ.get(name) or 1)) > 1:
                raise EyoloxError(
                    f"This is one of {task_count} tasks, and each would do the whole job by "
                    "itself. Start one task on each machine, and let it run torchrun. If the "
                    f"tasks are separate jobs, unset {name}."
                )
    elif options.dist_url in (None, "auto") or options.machine_rank >= options.num_machines:
        raise OptionError(
            "Several machines need --num_machines, a --machine_rank below it, and --dist-url "
            f"tcp://HOST:PORT of rank 0; got num_machines={options.num_machines}, "
            f"machine_rank={options.machine_rank}, dist_url={options.dist_url}."
        )


_job_counts: Counter[bytes] = Counter()


class RestartMarker:
    """A file that records a job's run directory for torchrun's next attempt.

    torchrun's restart count is insufficient: it omits the restarts that another node caused.
    """

    def __init__(self, job_key: bytes) -> None:
        """`job_key` distinguishes the jobs of one script."""
        _job_counts[job_key] += 1
        name = f"eyolox_{hashlib.sha256(job_key).hexdigest()[:16]}_{_job_counts[job_key]}"
        # LAUNCH/attempt_N/RANK/error.json, where each launch has its own directory.
        attempt_directory = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent
        is_elastic = attempt_directory.name.startswith("attempt_")
        self._path = attempt_directory.with_name(name) if is_elastic else None

    def read(self) -> Path | None:
        if self._path and self._path.exists():
            if (run_directory := Path(os.fsdecode(self._path.read_bytes()))).is_dir():
                return run_directory
            raise EyoloxError(
                "torchrun has restarted with rank 0 on another machine, which lacks "
                f"{run_directory}. Copy that directory here, and rerun with --resume."
            )
        if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
            logger.warning("torchrun has restarted, and found no run of an earlier attempt.")
        return None

    def write(self, run_directory: str) -> None:
        if self._path:
            with write_atomically(self._path) as temporary_path:
                temporary_path.write_bytes(os.fsencode(run_directory))
