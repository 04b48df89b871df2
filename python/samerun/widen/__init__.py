"""Runs a script with every float widened, and with its meaning unchanged. `docs/widen.md` says how.

Each float tensor is stored wide, and has a *nominal* dtype: the one that it has in the real run.
`_functions` shows the script the nominal dtypes, and `_operators` has torch compute in the wide one.
"""

from ._blame import where_raised
from ._widening import Widening

__all__ = ["Widening", "where_raised"]
