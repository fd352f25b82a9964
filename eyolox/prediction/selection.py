"""`predict --select`: the images and frames that are most worth labelling."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from loguru import logger
from numpy.typing import NDArray

from eyolox.data.fingerprints import MAX_DISTANCE, project_thumbnails
from eyolox.data.thumbnails import DECODED_HW, make_thumbnail
from eyolox.distributed.signals import defer_stop_signal
from eyolox.errors import EyoloxError
from eyolox.imaging.header import ImageError
from eyolox.imaging.images import read_image, read_image_reduced, write_image
from eyolox.inference.metadata import ModelInfo
from eyolox.inference.pipeline import ResultStream
from eyolox.inference.results import Result

MIN_UNCERTAIN_CONF = 0.05
SPARE_CANDIDATE_COUNT = 250  # stay in the pool, since later candidates change the order
# To the last weight that would be kept. Without a limit, one rare event fills the selection.
_MAX_WEIGHT_RATIO = 1.5
_BASE_UNCERTAINTY = 0.1  # of an image without detections, which may still show missed objects


class _Candidate(NamedTuple):
    result: Result  # without pixels
    spool_path: Path | None  # of a decoded frame
    vector: NDArray[np.float32]
    nearest_index: int  # among the images that the model has recorded
    nearest_distance: float
    uncertainties: NDArray[np.float64]  # by class


class _CandidatePool:
    """The best candidates so far. Its size does not depend on the number of results."""

    def __init__(self, info: ModelInfo, conf: float, spool_directory: Path) -> None:
        self.candidates, self.result_count = list[_Candidate](), 0
        self._conf, self._spool_directory = conf, spool_directory
        recorded_vectors = info.fingerprints.decode_vectors().astype(np.float32)
        # A distant vector avoids a special case for a model without records.
        distant_vector = np.full(recorded_vectors.shape[1], 1e6, np.float32)
        self._recorded_vectors = np.vstack([recorded_vectors, distant_vector])
        self._copy_distances = np.full(len(self._recorded_vectors), float(MAX_DISTANCE))
        self._uncertainty_sums = np.zeros(len(info.class_names))

    def add_result(self, result: Result) -> None:
        frame, spool_path = result.origin, None
        if (pixels := frame.pixels) is None:
            pixels = read_image_reduced(frame.file, DECODED_HW)[0]
        else:
            write_image(spool_path := self._spool_directory / f"{self.result_count}.jpg", pixels)
        vector = project_thumbnails(make_thumbnail(pixels)[None])[0].astype(np.float32)
        distances = np.linalg.norm(self._recorded_vectors - vector, axis=1)
        distance = float(distances[index := int(distances.argmin())])
        self._copy_distances[index] = min(self._copy_distances[index], distance)
        detections: Any = result.detections
        scores = detections.confidence
        variances = scores * (1 - scores) * (scores > MIN_UNCERTAIN_CONF)
        uncertainties = np.bincount(detections.class_id, variances, len(self._uncertainty_sums))
        self._uncertainty_sums += uncertainties
        self.result_count += 1
        draft = Result(replace(frame, pixels=None), detections[scores > self._conf])
        self.candidates.append(
            _Candidate(draft, spool_path, vector, index, distance, uncertainties)
        )

    def prune_to(self, count: int) -> None:
        """Greedily keep the highest uncertainty × distance to all that is labelled or kept."""
        if not (candidates := self.candidates):
            return
        _, _, vectors, nearest_indices, distances, uncertainties = zip(*candidates, strict=True)
        # AP averages over the classes, so each has the same weight in all, however rare it is.
        class_weights = self.result_count / self._uncertainty_sums.clip(1e-9)
        weights = _BASE_UNCERTAINTY + np.array(uncertainties) @ class_weights
        weights = weights.clip(max=_MAX_WEIGHT_RATIO * np.sort(weights)[-count:][0])
        # Saving changes an image. New frames of a fixed camera are near too, but not the nearest.
        is_new = distances > self._copy_distances[list(nearest_indices)]
        points, min_distances, kept_indices = np.array(vectors), distances * is_new, set[int]()
        while len(kept_indices) < count and min_distances.any():
            kept_indices.add(index := int(np.argmax(weights * min_distances)))
            min_distances = np.minimum(
                min_distances, np.linalg.norm(points - points[index], axis=1)
            )
        self.candidates = [candidates[index] for index in sorted(kept_indices)]
        for index, candidate in enumerate(candidates):
            if candidate.spool_path and index not in kept_indices:
                candidate.spool_path.unlink()


def select_results(results: ResultStream, count: int, conf: float, info: ModelInfo) -> ResultStream:
    """Yield errors at once, and at the end the best `count` results, filtered by `conf`."""
    if not info.trained_on:
        logger.info("The model records no training images, so copies of them may be selected.")
    with closing(results), TemporaryDirectory() as directory:
        pool, interrupt = _CandidatePool(info, conf, Path(directory)), None
        try:
            for result in results:
                if isinstance(result, EyoloxError):
                    yield result
                    continue
                try:
                    pool.add_result(result)
                except ImageError as error:
                    yield error
                if len(pool.candidates) >= 2 * (count + SPARE_CANDIDATE_COUNT):
                    pool.prune_to(count + SPARE_CANDIDATE_COUNT)
        except KeyboardInterrupt as error:  # a live stream has no other end
            interrupt = error
        with defer_stop_signal():  # until the consumer has written the last one
            pool.prune_to(count)
            _log_selection(len(pool.candidates), count, pool.result_count)
            yield from map(_restore_result, pool.candidates)
    if interrupt:
        raise interrupt


def _log_selection(selected_count: int, requested_count: int, result_count: int) -> None:
    has_copies = selected_count < min(requested_count, result_count)
    logger.info(
        f"Selected {selected_count:,} of {result_count:,} images or frames."
        + " In grey, the others are copies of these or of labelled images." * has_copies
    )


def _restore_result(candidate: _Candidate) -> Result | EyoloxError:
    frame, pixels = candidate.result.origin, None
    try:
        if candidate.spool_path:
            pixels = read_image(candidate.spool_path)
        else:
            frame.read_size_hw()  # the file may be gone by now
    except ImageError as error:
        return error
    return replace(candidate.result, origin=replace(frame, pixels=pixels))
