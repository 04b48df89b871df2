"""Runs a script with every float widened, and with its meaning unchanged. `docs/widen.md` says how.

Each float tensor is stored wide, and has a *nominal* dtype: the one that it has in the real run.
`functions` shows the script the nominal dtypes, and `operators` has torch compute in the wide one.
"""

from .blaming import blame
from .widening import Widening

__all__ = ["Widening", "blame"]
