"""The manual's table of Exp settings."""

import re
from itertools import cycle

from eyolox.training.exp import EYOLOXExp
from tests.training.support import CHECKOUT


def test_documented_defaults_match_the_exp():
    page = (CHECKOUT / "docs/exp-files.md").read_text("utf-8").partition("## Methods")[0]
    exp, rows = EYOLOXExp("eyolox-s"), re.findall(r"^\| (`.*?`) \| (`.*?`) \|", page, re.M)
    assert len(rows) > 30
    for row in rows:
        names, defaults = (re.findall(r"`(.*?)`", cell) for cell in row)
        for name, default in zip(names, cycle(defaults)):
            assert getattr(exp, name) == eval(default), name
