"""The GPU engine: fused, channels-last, and replayed from a CUDA graph.

On a CPU it runs eagerly, for the networks that cannot be exported.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from loguru import logger
from numpy.typing import NDArray
from torch import Tensor, nn

from eyolox.errors import EyoloxError
from eyolox.inference.engines.batching import Batcher
from eyolox.inference.engines.graph import DetectionGraph, non_max_suppression, select_detections
from eyolox.inference.engines.protocol import Boxes, Thresholds
from eyolox.inference.metadata import has_only_known_layers
from eyolox.resource_limits import pause_gc

_WARM_UP_RUN_COUNT = 2

_capture_lock = threading.Lock()  # torch allows one capture at a time in a process
_tf32_lock = threading.Lock()


class TorchEngine:
    """Runs concurrent calls as batches of up to `concurrency` images."""

    def __init__(
        self,
        network: nn.Module,
        input_size: tuple[int, int],
        device: str,
        precision: str | None,
        concurrency: int = 1,
    ) -> None:
        # With its index, since `cuda` means GPU 0 in each new thread.
        self._device, self.concurrency = torch.empty(0, device=device).device, concurrency
        on_gpu = device != "cpu"
        self._capture_stream = torch.cuda.Stream(self._device) if on_gpu else None
        # On a GPU, a new shape means new cuDNN plans and a new capture, for a fraction of a ms.
        self.supports_dynamic_shapes = not on_gpu and has_only_known_layers(network)
        self._network, self._batcher = network, Batcher(concurrency)
        self._build_module("fp16" if on_gpu and precision != "fp32" else "fp32")
        self._ensure_captured((1, *input_size, 3))

    @property
    def name(self) -> str:
        return "CUDA graph" if self._cuda_graphs else "PyTorch"

    def wait_for_compilation(self) -> None:
        """Return at once: this engine compiles nothing in the background."""

    def __call__(self, image: NDArray[np.uint8], thresholds: Thresholds) -> Boxes:
        return self._batcher.submit(self._run_batch, image, thresholds)

    def _build_module(self, precision: str) -> None:
        self.precision, self._module = precision, DetectionGraph(self._network)
        dtype = torch.float16 if precision == "fp16" else torch.float32
        self._module.to(self._device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._cuda_graphs: dict[tuple[int, ...], tuple[Any, Tensor, tuple[Tensor, ...]]] = {}

    def _run_batch(self, images: NDArray[np.uint8], thresholds: Thresholds) -> Boxes:
        boxes, nms_boxes, scores, class_ids = self._compute_candidates(images)
        if (boxes.sum() + scores.sum()).isnan():  # NaN would look like an image without objects
            if self.precision == "fp32":
                raise EyoloxError(
                    "The model's outputs contain NaN. Its training probably diverged."
                )
            logger.warning("In fp16, the model's outputs contain NaN. It now runs in fp32.")
            self._build_module("fp32")
            return self._run_batch(images, thresholds)
        with torch.inference_mode():
            if thresholds.classes is not None:
                scores = scores.where(torch.isin(class_ids, class_ids.new(thresholds.classes)), -1)
            nms_boxes = boxes if thresholds.agnostic_nms else nms_boxes
            limits = map(torch.from_numpy, thresholds.to_arrays().values())
            kept_indices = non_max_suppression(nms_boxes, scores[:, None], *limits)
            # A single copy to the host, because each one synchronizes with the GPU.
            rows = torch.column_stack(
                select_detections(boxes, scores, class_ids, kept_indices)
            ).cpu()
        return Boxes(rows[:, :4].numpy(), rows[:, 4].numpy(), *rows[:, 5:].long().numpy().T)

    def _compute_candidates(self, images: NDArray[np.uint8]) -> tuple[Tensor, ...]:
        self._ensure_captured(images.shape)
        if images.shape not in self._cuda_graphs:
            return self._run_eagerly(torch.from_numpy(images))
        graph, inputs, outputs = self._cuda_graphs[images.shape]
        with torch.inference_mode(), torch.cuda.device(self._device):
            inputs.copy_(torch.from_numpy(images))
            graph.replay()
        return outputs

    def _run_eagerly(self, images: Tensor) -> tuple[Tensor, ...]:
        no_autocast = torch.autocast(self._device.type, enabled=False)
        precision = _disable_tf32() if self.precision == "fp32" else nullcontext()
        with torch.inference_mode(), no_autocast, precision:
            return self._module.compute_candidates(images.to(self._device))

    def _ensure_captured(self, shape: tuple[int, ...]) -> None:
        if self._capture_stream is None or shape in self._cuda_graphs:
            return
        try:
            # Collecting another engine's graph during a capture would invalidate the capture.
            with _capture_lock, pause_gc(), torch.cuda.device(self._device):
                self._capture_graph(shape, self._capture_stream)
        except RuntimeError as error:
            if shape[0] > 1:  # out of memory: `Batcher` retries with smaller batches
                raise
            self._capture_stream, reason = None, str(error).strip().splitlines()[0]
            logger.warning(f"Running without a CUDA graph, which is slower: {reason}")

    def _capture_graph(self, shape: tuple[int, ...], stream: torch.cuda.Stream) -> None:
        inputs = torch.zeros(shape, dtype=torch.uint8, device=self._device)
        run, graph = partial(self._run_eagerly, inputs), torch.cuda.CUDAGraph()
        # Graphs can share a pool, because each replay's outputs are read before the next replay.
        pool = next((other_graph.pool() for other_graph, *_ in self._cuda_graphs.values()), None)
        stream.wait_stream(torch.cuda.current_stream())
        # `torch.cuda.graph` would leave its stream current after a failed capture.
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_RUN_COUNT):  # libraries initialize outside the capture
                run()
            # The result is the same at any size, so only the first capture checks it.
            has_synchronization = pool is None and _synchronizes_with_gpu(run)
            stream.synchronize()
            torch.cuda.empty_cache()  # only this stream could reuse the warm-up's blocks
            # Checked in advance, since a failed capture corrupts torch's RNG state.
            if has_synchronization:
                raise RuntimeError("a layer synchronizes with the GPU.")
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                outputs = run()
            finally:
                graph.capture_end()
        self._cuda_graphs[shape] = graph, inputs, outputs


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Stop cuDNN from rounding fp32 to the 11 bits of fp16, as it does by default.

    A level that inherits its `fp32_precision` stops inheriting once it is assigned. So levels are
    overridden from the top down: one that still differs then has an explicit value to restore.
    """
    backends: Any = torch.backends
    with _tf32_lock, ExitStack() as stack:
        for level in (backends, backends.cudnn, backends.cudnn.conv):
            if (previous_precision := level.fp32_precision) != "ieee":
                stack.callback(setattr, level, "fp32_precision", previous_precision)
                level.fp32_precision = "ieee"
        yield


def _synchronizes_with_gpu(run: Callable[[], object]) -> bool:
    """Use torch's process-wide check in its warning mode, and ignore other threads' warnings."""
    thread_ids = set()

    def record_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        if "called a synchronizing" in str(message):
            thread_ids.add(threading.get_ident())

    with warnings.catch_warnings(action="always"), ExitStack() as stack:
        warnings.showwarning = record_warning
        stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("warn")
        run()
    return threading.get_ident() in thread_ids
