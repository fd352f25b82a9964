"""The paper's tables: the Exp file of each row, and the metrics that the paper reports for it."""

from pathlib import Path

from eyolox.data.dataset import Split

_PACKAGE = Path(__file__).parents[1]
# A wheel carries a copy of the checkout's exps/.
EXP_DIRECTORY = _PACKAGE / "_exps" if (_PACKAGE / "_exps").is_dir() else _PACKAGE.parent / "exps"

TABLES = {
    1: "ablation/table1_*.py",
    2: "ablation/table2_*.py",
    3: "ablation/table3_*.py",
    5: "voc/*.py",
}

_COCO_VAL, _VOC_TEST = (5000, 80), (4952, 20)  # images and classes
METRIC_NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl")
_EYOLOX_S_METRICS = (42.2, 61.6, 45.4, 23.5, 46.0, 58.4)
_REPORTED_METRICS: dict[tuple[int, int], dict[str, tuple[float, ...]]] = {
    _COCO_VAL: {
        "table1_1_yolox_s": (40.5, 59.3, 43.7, 23.2, 44.8, 54.1),
        "table1_2_no_panet": (33.1, 50.2, 36.1, 13.5, 35.9, 44.1),
        "table1_3_cspd": (37.0, 55.0, 39.3, 16.2, 39.7, 57.5),
        "table1_4_cspfsa": (38.6, 55.9, 41.3, 17.3, 41.6, 58.3),
        "table1_5_cspsppf": (39.3, 56.6, 42.2, 18.9, 42.5, 58.3),
        "table1_6_simasff": (40.8, 60.3, 43.8, 22.5, 44.2, 55.9),
        "table1_7_erdhead": (41.4, 60.9, 44.2, 23.0, 45.2, 56.5),
        "table2_a": (41.3,),
        "table2_b": (41.3,),
        "table2_a_ese": (41.4,),
        "table2_b_ese": (41.5,),
        "table3_a_ese_weak": (41.4,),
        "table3_b_ese_weak": (41.5,),
        "table3_a_ese_strong": (42.2,),
        "table3_b_ese_strong": (42.2,),
        "eyolox_s": _EYOLOX_S_METRICS,
        "yolox_s": (40.5, 59.3, 43.7, 23.2, 44.8, 54.1),
    },
    _VOC_TEST: {"eyolox_s_voc": (62.5, 81.5, 69.3), "yolox_s_voc": (59.3, 79.5, 65.4)},
}


def list_table_files(number: int) -> list[str]:
    return sorted(map(str, EXP_DIRECTORY.glob(TABLES[number])))


def get_reported_metrics(exp_name: str, split: Split) -> dict[str, float]:
    """Return the paper's metrics for this Exp, from 0 to 1, if `split` is the paper's."""
    percents = _REPORTED_METRICS.get((len(split), len(split.classes)), {}).get(exp_name, ())
    return {name: percent / 100 for name, percent in zip(METRIC_NAMES, percents, strict=False)}
