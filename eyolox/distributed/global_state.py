"""Preserving the process-wide state of the program that calls a job."""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import cv2
import numpy as np
import torch


@contextmanager
def preserve_global_state() -> Iterator[None]:
    """Restore on exit the state that training or upstream's `configure_module` changes."""
    with ExitStack() as stack:
        for name in ("benchmark", "deterministic"):
            stack.callback(setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        if "OPENCV_OPENCL_RUNTIME" not in os.environ:
            stack.callback(os.environ.pop, "OPENCV_OPENCL_RUNTIME", None)
        if sys.platform != "win32":
            import resource

            file_limit = resource.RLIMIT_NOFILE
            stack.callback(resource.setrlimit, file_limit, resource.getrlimit(file_limit))
        yield
