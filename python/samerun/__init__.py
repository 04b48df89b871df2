"""Finds the step and the tensor at which a PyTorch training run first differed from a reference.

`samerun record -- python train.py` needs none of this; it is for notebooks and tests.
Importing the package does not import torch.
"""

from ._api import Recording, add, calibrate, compare, record
from ._native import VERSION as __version__
from ._native import Error
from ._report import CheckFailed, Report
from ._verify import verify

__all__ = [
    "CheckFailed",
    "Error",
    "Recording",
    "Report",
    "__version__",
    "add",
    "calibrate",
    "compare",
    "record",
    "verify",
]
