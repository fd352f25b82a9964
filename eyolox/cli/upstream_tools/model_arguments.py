"""Resolution of the model flags of upstream's `demo.py` and `export_onnx.py`."""

from argparse import Namespace
from pathlib import Path

from eyolox.checkpoints.model_spec import ModelSource
from eyolox.errors import OptionError
from eyolox.imaging.sizes import Size

CKPT_HELP = "default: the newest run's best checkpoint"


def resolve_model(args: Namespace) -> tuple[Path, ModelSource, Size | None, Path]:
    """Return the checkpoint, the Exp (None without -n or -f), the size and the run directory."""
    checkpoint = args.checkpoint and Path(args.checkpoint)
    if not (args.exp_file or args.model):
        if not checkpoint or args.overrides:
            raise OptionError("Specify the model with -n or -f.")
        run_directory = Path("YOLOX_outputs", args.experiment_name or checkpoint.stem)
        return checkpoint, None, args.size, run_directory

    from eyolox.evaluation.checkpoint_selection import select_checkpoint
    from eyolox.exp.loader import load_exp

    exp = load_exp(args.exp_file, args.model, args.overrides)
    size = args.size or (exp.test_size if "test_size" in args.overrides[::2] else None)
    run_directory = Path(exp.output_dir, args.experiment_name or exp.exp_name)
    if not checkpoint:
        checkpoint = Path(select_checkpoint(None, run_directory, None))
        run_directory = checkpoint.parent
    return checkpoint, exp, size, run_directory
