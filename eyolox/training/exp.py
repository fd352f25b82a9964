"""Where Exp files import their base class from."""

from eyolox.exp.base import EYOLOXExp

__all__ = ["EYOLOXExp"]
