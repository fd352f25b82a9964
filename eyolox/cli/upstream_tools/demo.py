"""Detect objects in images, a video or a webcam, with the flags of YOLOX's demo."""

import argparse
import time

from loguru import logger

from eyolox.cli.flags import add_exp_flags, add_model_flags
from eyolox.cli.upstream_tools import TENSORRT_HELP
from eyolox.cli.upstream_tools.model_arguments import CKPT_HELP, resolve_model
from eyolox.errors import EyoloxError
from eyolox.inference.detector import Detector
from eyolox.inference.engines.factory import select_default_device
from eyolox.prediction.runner import run_prediction
from eyolox.prediction.writers import AnnotatedImageWriter, CountWriter, WindowWriter, Writer
from eyolox.sources.discovery import find_sources


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("demo", choices=("image", "video", "webcam"))
    add_model_flags(parser, CKPT_HELP)
    add_exp_flags(parser)
    parser.add_argument(
        "--path", default="./assets/dog.jpg", help="an image, directory, video or URL"
    )
    parser.add_argument("--camid", type=int, default=0, help="the webcam's index")
    parser.add_argument(
        "--save_result", action="store_true", help="write annotated images or video"
    )
    parser.add_argument("--device", default="cpu", help="cpu or gpu")
    parser.add_argument("--conf", type=float, default=0.3, help="the confidence threshold")
    parser.add_argument("--nms", type=float, default=0.3, help="the IoU threshold of NMS")
    parser.add_argument("--fp16", action="store_true", help="half precision, on a GPU")
    parser.add_argument("--legacy", action="store_true", help="for weights of YOLOX 0.1.0")
    parser.add_argument("--fuse", action="store_true", help="accepted: models are always fused")
    parser.add_argument("--trt", action="store_true", help="explain how to use TensorRT")


def run(args: argparse.Namespace) -> int:
    if args.trt:
        raise EyoloxError(TENSORRT_HELP)

    checkpoint, exp, size, run_directory = resolve_model(args)
    listing = find_sources(args.camid if args.demo == "webcam" else args.path, run_directory.parent)
    if listing.errors:
        raise listing.errors[0]
    sources = [source for source in listing.sources if source.type in (args.demo, "camera", "url")]
    if not sources:
        raise EyoloxError(f"There is no {args.demo} at {args.path}. Check the mode and --path.")
    if args.legacy:
        from eyolox.inference.legacy import apply_legacy_preprocessing

        exp = apply_legacy_preprocessing(exp)
    device = args.device  # `Detector` parses it
    if device in ("gpu", "cuda") and (device := select_default_device()) == "cpu":
        logger.warning("There is no GPU to use: running on the CPU.")
    precision = None if device == "cpu" or args.fp16 else "fp32"
    detector = Detector(
        checkpoint, exp, conf=args.conf, nms=args.nms, size=size, device=device, precision=precision
    )

    output_directory = run_directory / "vis_res" / time.strftime("%Y_%m_%d_%H_%M_%S")
    writers: list[Writer] = [CountWriter()]
    if args.save_result:
        writers.append(AnnotatedImageWriter(output_directory))
    elif args.demo != "image":
        writers.append(WindowWriter())
    result_directory = output_directory if args.save_result else None
    summary = run_prediction(listing._replace(sources=sources), detector, writers, result_directory)
    return int(summary.unreadable > 0)
