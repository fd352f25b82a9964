"""Suspected label errors: where a model's detections contradict the labels, and how strongly."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eyolox.data.dataset import Split
from eyolox.data.metrics.matching import compute_box_iou
from eyolox.data.metrics.predictions import CLASS_COLUMN, SCORE_COLUMN, Predictions

WRONG_CLASS, MISSING_BOX = "wrong_class", "missing_box"
MISPLACED_BOX, BOX_ON_NOTHING = "misplaced_box", "box_on_nothing"
KINDS = WRONG_CLASS, MISSING_BOX, MISPLACED_BOX, BOX_ON_NOTHING

_MIN_STRENGTH = 0.25  # of the evidence for a suspect, and of a detection that suggests a fix
_AGREEMENT_IOUS = (0.45, 0.7)  # between these, a detection goes from contradicting to confirming
_MIN_SHIFTED_IOU, _SAME_OBJECT_IOU = 0.1, 0.5
_MAX_ABSENCE_STRENGTH = 0.9  # a model also misses real objects
_ROTATED_ABSENCE_WEIGHT = 0.8
_SUPPORT_EXPONENT = 8  # even a score of 0.2 shows that there is an object
_CLASS_SCORE_PRIOR = 0.1  # keeps faint detections from outvoting a label
_FREQUENCY_WEIGHT = 10  # the score halves once a tenth of the images have the same kind of suspect

type FloatArray = NDArray[np.float64]


class Suspect(NamedTuple):
    score: float  # from 0 to 1; it orders the suspects, and is not a probability
    kind: str
    image_index: int
    label_index: int | None  # into the split's boxes
    detection: FloatArray | None  # the suggested box, as a row of `Predictions`


def find_suspects(
    split: Split, predictions: Predictions, rotated_predictions: Predictions
) -> list[Suspect]:
    """Return the suspects of one split. A contradiction that many images share scores lower.

    Such a contradiction is more likely the model's weakness or the dataset's convention. That
    also makes the splits comparable, although the model has trained on only one. It memorizes
    wrong labels there, but not in the images rotated by 180°, which give `rotated_predictions`.
    """
    recalls = _compute_class_recalls(split, rotated_predictions)
    candidates = [
        suspect
        for index, views in enumerate(zip(predictions, rotated_predictions, strict=True))
        for suspect in _iter_image_suspects(split, index, views, recalls)
        if suspect.score >= _MIN_STRENGTH
    ]
    candidates.sort(key=lambda suspect: -suspect.score)
    suspects, image_ranks_by_kind = [], {kind: dict[int, int]() for kind in KINDS}
    for suspect in candidates:
        ranks = image_ranks_by_kind[suspect.kind]
        frequency = ranks.setdefault(suspect.image_index, len(ranks)) / len(split)
        suspects.append(suspect._replace(score=suspect.score / (1 + _FREQUENCY_WEIGHT * frequency)))
    return suspects


class _Evidence(NamedTuple):
    """How one view's detections relate to an image's labels. Matrices are (detection, label)."""

    ious: FloatArray
    supports: FloatArray  # for each label, the highest score that confirms it
    unexplained_scores: FloatArray  # for each detection, its score unless it confirms a label
    shifted_scores: FloatArray  # of a label's class, beside its box
    other_class_scores: FloatArray  # of another class, in a label's box


def _collect_evidence(split: Split, rows: slice, detections: FloatArray) -> _Evidence:
    scores, is_crowd = detections[:, SCORE_COLUMN, None], split.crowd[rows]
    ious = compute_box_iou(detections, split.boxes_xyxy[rows], is_crowd)
    is_same_class = detections[:, CLASS_COLUMN, None] == split.class_ids[rows]
    overlaps = np.interp(ious, _AGREEMENT_IOUS, (0, 1))
    agreements = overlaps * (is_same_class | is_crowd | split.difficult[rows])
    unexplained_scores = scores * (1 - agreements.max(1, initial=0, keepdims=True))
    return _Evidence(
        ious,
        (scores * agreements).max(0, initial=0),
        unexplained_scores[:, 0],
        unexplained_scores * (is_same_class & (ious > _MIN_SHIFTED_IOU)),
        unexplained_scores * overlaps * ~is_same_class,
    )


def _compute_class_recalls(split: Split, predictions: Predictions) -> FloatArray:
    """A view counts as far as the model finds the class in it: little for upside-down digits."""
    supports = [
        _collect_evidence(split, split.get_box_slice(index), detections).supports
        for index, detections in enumerate(predictions)
    ]
    found_ids = split.class_ids[np.concatenate(supports) > _MIN_STRENGTH]
    return np.bincount(found_ids, None, len(split.classes)) / split.count_boxes_per_class().clip(1)


def _compute_absence(evidence: _Evidence, column: int) -> float:
    presence = evidence.other_class_scores[:, column].max(initial=evidence.supports[column])
    return _MAX_ABSENCE_STRENGTH * (1 - presence) ** _SUPPORT_EXPONENT


def _vote_on_class(
    column: int,
    views: Sequence[FloatArray],
    evidence: Sequence[_Evidence],
    weights: Sequence[float],
) -> tuple[float, FloatArray | None]:
    """Return the evidence for another class than the label's, and its best detection."""
    scores = [view.other_class_scores[:, column] for view in evidence]
    if not (other_score := np.average([values.max(initial=0) for values in scores], 0, weights)):
        return 0, None
    support = np.average([view.supports[column] for view in evidence], 0, weights)
    strength = np.sqrt(other_score / (other_score + support + _CLASS_SCORE_PRIOR))
    return strength, np.concatenate(views)[
        np.concatenate([*map(np.multiply, scores, weights, strict=True)]).argmax()
    ]


def _iter_image_suspects(
    split: Split, index: int, views: Sequence[FloatArray], rotated_recalls: FloatArray
) -> Iterator[Suspect]:
    rows, detections = split.get_box_slice(index), views[0]
    evidence = [_collect_evidence(split, rows, view) for view in views]
    upright, rotated = evidence
    suggestions = np.zeros((0, detections.shape[1]))
    for column in np.flatnonzero(~split.crowd[rows] & ~split.difficult[rows]).tolist():
        label, support = int(rows.start) + column, upright.supports[column]
        recall, absence = rotated_recalls[split.class_ids[label]], _compute_absence(upright, column)
        rotated_absence = _ROTATED_ABSENCE_WEIGHT * recall**2 * _compute_absence(rotated, column)
        suspect = Suspect(max(absence, rotated_absence), BOX_ON_NOTHING, index, label, None)
        if (score := upright.shifted_scores[:, column].max(initial=0)) > max(
            _MIN_STRENGTH, support
        ):
            strength = 1 - (1 - absence) * (1 - score * (1 - support))
            detection = detections[upright.shifted_scores[:, column].argmax()]
            suspect = Suspect(strength, MISPLACED_BOX, index, label, detection)
        strength, other_detection = _vote_on_class(column, views, evidence, (1, recall))
        if strength > suspect.score:
            suspect = Suspect(strength, WRONG_CLASS, index, label, other_detection)
        if suspect.detection is not None:
            suggestions = np.vstack([suggestions, suspect.detection])
        yield suspect

    strengths = upright.unexplained_scores * (1 - upright.ious.max(1, initial=0) ** 2)
    strengths *= split.declared_class_mask[detections[:, CLASS_COLUMN].astype(int)]
    for row in np.flatnonzero(strengths >= _MIN_STRENGTH):  # by descending score
        no_crowds = np.zeros(len(suggestions), bool)
        overlaps = compute_box_iou(detections[[row]], suggestions, no_crowds)
        if not (overlaps > _SAME_OBJECT_IOU).any():
            suggestions = np.vstack([suggestions, detections[row]])
            yield Suspect(strengths[row], MISSING_BOX, index, None, detections[row])
