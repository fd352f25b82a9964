"""The EYOLOX network. Each block is independent, and takes its channel counts as arguments."""

from eyolox.models.architecture import ARCHITECTURES, Architecture, architecture_named
from eyolox.models.cspd import CBAM, CSPD
from eyolox.models.cspfsa import CSPFSA
from eyolox.models.cspsppf import CSPSPPF
from eyolox.models.head import ERDHead
from eyolox.models.neck import EYOLOXNeck
from eyolox.models.simasff import SimASFF

__all__ = [
    "ARCHITECTURES",
    "CBAM",
    "CSPD",
    "CSPFSA",
    "CSPSPPF",
    "Architecture",
    "ERDHead",
    "EYOLOXNeck",
    "SimASFF",
    "architecture_named",
]
