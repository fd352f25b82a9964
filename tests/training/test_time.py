"""`--time`, on a simulated clock."""

from types import SimpleNamespace

import pytest
from yolox.exp import Exp

import eyolox
from eyolox import EyoloxError
from eyolox.errors import OptionError
from eyolox.training.options import parse_duration, parse_train_options
from eyolox.training.progress import Progress
from eyolox.training.schedule import TimeBasedLRScheduler, TimeBasedSchedule
from eyolox.training.trainer import Trainer
from tests.training.support import read_result_rows, save_yolox, train_small_model

TINY_OPTIONS = {"epochs": None, "overrides": {"width": 0.0625}}
STEP_SECONDS = 2


def simulate_run(steps_per_epoch, evaluation_steps, evaluation_seconds, is_finetuning=True):
    """Follow a schedule of 70 s, with 10 s of set-up and 1 s for each step."""
    exp = Exp()
    exp.max_epoch, exp.warmup_epochs, exp.no_aug_epochs = 30, 1.5, 4
    progress = Progress(0, (64, 64), steps_per_epoch=steps_per_epoch, setup_seconds=10)
    progress.evaluation_steps, learning_rates, mosaic_flags = evaluation_steps, [], []
    schedule = TimeBasedSchedule(exp, progress, 70)
    scheduler = TimeBasedLRScheduler(
        exp.get_lr_scheduler(1, steps_per_epoch), schedule, is_finetuning
    )
    while not schedule.is_complete():
        mosaic_flags.append(not schedule.is_no_aug_phase())
        while not schedule.should_end_epoch(mosaic_flags[-1]):
            learning_rates.append(scheduler.update_lr(0))
            progress.add_step({})
            progress.seconds += 1
        if should_evaluate := schedule.should_evaluate():
            progress.seconds += evaluation_seconds
            progress.evaluation_seconds = evaluation_seconds
        progress.finish_epoch(**{"AP": 0} if should_evaluate else {})
    return progress, learning_rates, mosaic_flags


@pytest.mark.parametrize(
    "costs",
    [(3, 0.5, 5), (100, 0.5, 5), (100, 16, 16)],
    ids=["many epochs", "one", "slow validation"],
)
def test_complete_schedule_fits_the_budget(costs):
    progress, learning_rates, mosaic_flags = simulate_run(*costs)
    assert 65 <= progress.setup_seconds + progress.seconds <= 70
    # So short a run warms up for a third.
    assert 0.2 < learning_rates.index(max(learning_rates)) / len(learning_rates) < 0.45
    assert learning_rates[-1] == pytest.approx(0.05 * max(learning_rates), rel=0.1)
    assert mosaic_flags[0] and not mosaic_flags[-1] and "AP" in progress.history[-1]


def test_paper_recipe_keeps_its_warmup_fraction():
    _, learning_rates, _ = simulate_run(3, 0.5, 5, is_finetuning=False)
    assert learning_rates.index(max(learning_rates)) / len(learning_rates) < 0.1


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, step_count=0, stop_step=None, setup=0, evaluation=5)
    fake_time = SimpleNamespace(time=lambda: clock.now, monotonic=lambda: clock.now)
    for module in ("api", "runner", "trainer"):
        monkeypatch.setattr(f"eyolox.training.{module}.time", fake_time)
    original_evaluate, prepare = Trainer.evaluate_and_save_model, Trainer.prepare_training

    def advance_for_step(trainer):
        clock.now, clock.step_count = clock.now + STEP_SECONDS, clock.step_count + 1
        trainer.stop_requested = clock.step_count == clock.stop_step

    def advance_for_evaluation(trainer):
        clock.now += clock.evaluation
        original_evaluate(trainer)

    def advance_for_setup(trainer, *args):
        clock.now += clock.setup
        prepare(trainer, *args)

    monkeypatch.setattr(Trainer, "prepare_training", advance_for_setup)
    monkeypatch.setattr(Trainer, "before_iter", advance_for_step)
    monkeypatch.setattr(Trainer, "evaluate_and_save_model", advance_for_evaluation)
    return clock


def test_both_stages_share_the_time_budget_and_resume_with_the_remainder(shapes, tmp_path, clock):
    clock.evaluation = 1
    options = {"pretrained": save_yolox(tmp_path / "y.pth"), "epochs": None, "batch_size": 2}
    for clock.stop_step, resume in ((3, False), (24, True)):  # in the teacher, then in the student
        with pytest.raises(KeyboardInterrupt):
            train_small_model(shapes, tmp_path / "run", time="100s", resume=resume, **options)
        assert (tmp_path / "run/latest_ckpt.pth").exists() == resume
        clock.now += 2500
    run = eyolox.train(out=tmp_path / "run", resume=True)
    assert 90 <= (end_time := clock.now) - 6000 <= 100
    for directory in (run.folder, run.folder / "teacher"):
        rows = read_result_rows(directory)
        assert float(rows[0]["l1_loss"]) == 0 < float(rows[-1]["l1_loss"]) and rows[-1]["AP"]
    eyolox.train(out=run.folder, resume=True)
    assert clock.now == end_time


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("1.5h", 5400), ("1h 30m", 5400), ("2d", 172800)]
)
def test_durations_are_parsed(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("duration", [20, "0m", "-5m", "1h30"])
def test_ambiguous_duration_is_rejected(duration):
    with pytest.raises(OptionError):
        parse_train_options(time=duration)


def test_insufficient_budget_is_reported(shapes, tmp_path, clock, log):
    clock.setup, clock.evaluation = 30, 100
    with pytest.raises(EyoloxError, match="Setting up took 30 s"):
        train_small_model(shapes, tmp_path / "run", time="20s", **TINY_OPTIONS)
    train_small_model(shapes, tmp_path / "run", time="40s", **TINY_OPTIONS)
    assert any("one validation takes 100 s" in line for line in log)
