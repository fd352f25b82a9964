"""Flags that several commands share. Those of upstream's tools keep their spelling."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from eyolox.data.names import LABEL_FORMATS
from eyolox.devices import hide_gpus
from eyolox.errors import OptionError

_CACHE_MODES = ("ram", "disk", "none")
_LOGGERS = ("tensorboard", "wandb", "mlflow")
_BOOLEAN: dict[str, Any] = {"action": BooleanOptionalAction}
_INTEGER: dict[str, Any] = {"type": int, "metavar": "N"}


def add_model_flags(parser: ArgumentParser, checkpoint_help: str, *, names: bool = True) -> None:
    add_argument = parser.add_argument_group("model").add_argument
    if names:
        add_argument(
            "-n", "--name", dest="model", help="a model: eyolox-{nano,tiny,s,m,l}, or yolox-*"
        )
        add_argument("-f", "--exp_file", help="an Exp file, such as exps/eyolox_s.py")
    add_argument("-c", "--ckpt", dest="checkpoint", help=checkpoint_help)
    add_argument(
        "--size", "--tsize", type=parse_size, metavar="PX", help="the input size: N or HxW"
    )


def get_specified_model(args: Namespace) -> str | None:
    if args.model and args.exp_file:
        raise OptionError(f"Specify -n {args.model} or -f {args.exp_file}, not both.")
    return args.exp_file or args.model


def add_exp_flags(parser: ArgumentParser) -> None:
    parser.add_argument("-expn", "--experiment-name", help="the run's name in YOLOX_outputs")
    help_text = "override settings of the Exp, as in: flip_prob 0"
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help=help_text)


def add_names_flag(parser: ArgumentParser) -> None:
    help_text = "the model's classes, in its order, for a checkpoint that records none"
    parser.add_argument("--names", type=parse_comma_list, metavar="A,B,…", help=help_text)


def parse_comma_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def add_tile_flag(
    parser: ArgumentParser, default_description: str = "as the model was trained"
) -> None:
    help_text = f"split large images into tiles of the input size (default: {default_description})"
    parser.add_argument("--tile", **_BOOLEAN, help=help_text)


def add_threshold_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--conf", type=float, help="the confidence threshold (default: 0.25)")
    parser.add_argument("--nms", type=float, help="the IoU threshold of NMS (default: 0.45)")
    parser.add_argument("--max-detections", **_INTEGER, help="the limit per image (default: 300)")


def get_specified_options(args: Namespace, *names: str) -> dict[str, Any]:
    """Return the options among `names` that have a value, as keyword arguments."""
    return {name: value for name in names if (value := vars(args)[name]) is not None}


def parse_size(text: str) -> int | tuple[int, int]:
    height, separator, width = text.lower().replace(",", "x").partition("x")
    return (int(height), int(width)) if separator else int(height)


def add_data_flags(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument_group("data").add_argument
    add_argument(
        "--data",
        action="append",
        metavar="DIR",
        help="a directory or zip of COCO, VOC, YOLO or LabelMe labels; repeat it to join several",
    )
    add_argument("--format", choices=LABEL_FORMATS, help="the label format, if DIR holds several")
    add_argument("--skip-bad", **_BOOLEAN, help="skip unusable images")


def add_process_flags(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument_group("devices").add_argument
    add_argument("-b", "--batch-size", **_INTEGER, help="the batch size over all devices")
    add_argument("--device", help="cpu, cuda:N or a list such as 0,2 (default: every GPU)")
    add_argument("-d", "--devices", **_INTEGER, help="the number of GPUs (default: all)")
    add_argument("--num_machines", **_INTEGER, help="the number of machines, without torchrun")
    add_argument("--machine_rank", **_INTEGER, help="this machine's rank, from 0")
    add_argument("--dist-backend", help="default: nccl, and gloo on a CPU or on Windows")
    add_argument("--dist-url", help="tcp://HOST:PORT of the machine of rank 0")


def add_training_flags(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument_group("initial weights").add_argument
    add_argument(
        "--pretrained", metavar="FILE|none", help="a YOLOX checkpoint (default: the official one)"
    )
    add_argument("--backbone-only", **_BOOLEAN, help="load only the backbone of --pretrained")
    add_argument("--teacher", metavar="MODEL|none", help="a checkpoint or yolox-* to distil from")

    add_argument = parser.add_argument_group("recipe").add_argument
    add_argument(
        "--recipe", choices=("paper", "finetune"), help="default: finetune with --data and no -f"
    )
    add_argument("--epochs", **_INTEGER, help="the length of the run (default: the recipe's)")
    add_argument("--time", metavar="20m", help="fit the run to this time: 90s, 20m, 1h30m, 2d")
    add_tile_flag(parser, "only if the objects are otherwise too small")
    add_argument("--lr", type=float, metavar="RATE", help="the peak learning rate")
    add_argument("--seed", **_INTEGER, help="the random seed (default: a new one)")
    add_argument(
        "--accumulate", **_INTEGER, help="accumulate the gradients of N micro-batches per batch"
    )
    add_argument(
        "--patience",
        **_INTEGER,
        help="skip to the no-augmentation epochs after N epochs without a new best; 0: never",
    )
    add_argument("--freeze-backbone", **_BOOLEAN, help="keep the backbone's weights fixed")

    add_argument = parser.add_argument_group("run").add_argument
    add_argument(
        "--fast", **_BOOLEAN, help="use bf16 and batched SimOTA (default for finetune with --data)"
    )
    add_argument("--fp16", **_BOOLEAN, help="use YOLOX's mixed precision")
    add_argument(
        "--cache", nargs="?", choices=_CACHE_MODES, help="cache resized images, memory-mapped"
    )
    add_argument("-o", "--occupy", **_BOOLEAN, help="reserve the GPU's memory first")
    add_argument("-l", "--logger", choices=_LOGGERS, help="where to log (default: tensorboard)")
    add_process_flags(parser)


def hide_unused_gpus(args: Namespace) -> None:
    """Only for commands: a call from Python must not change its program's environment."""
    if args.device == "cpu":
        hide_gpus()


def expand_bare_cache_flag(argv: Sequence[str]) -> list[str]:
    """0.3.0's `--cache` takes no value, so it must not consume a following KEY."""
    return [
        "--cache=ram" if token == "--cache" and next_token not in _CACHE_MODES else token
        for token, next_token in zip_longest(argv, argv[1:])
    ]
