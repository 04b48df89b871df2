"""How much of a step is read. What a log keeps of it is decided later."""

from typing import Any, NamedTuple


class Depth(NamedTuple):
    is_full: bool
    """Only a full step has activations, generators, optimizer state and what no optimizer updates."""
    roles: frozenset[str] = frozenset()

    def reads(self, role: str) -> bool:
        return self.is_full or role in self.roles


FULL = Depth(True)
_LIGHT = frozenset(("input", "custom", "loss", "received_gradient", "parameter", "buffer"))
_GUARDED = frozenset(("loss", "gradient", "parameter", "buffer"))


def of_step(config: dict[str, Any], number: int, is_taken: bool) -> Depth:
    """`is_taken` says that a log or a comparison takes the run's steps."""
    sampling, is_guarded = config.get("sampling", {}), "guard" in config
    last = sampling.get("last")
    is_in_window = (sampling.get("first") or 0) <= number <= (number if last is None else last)
    is_kept = (is_taken or not is_guarded) and is_in_window and number % (sampling.get("every") or 1) == 0
    if config["health"] or (is_kept and not sampling.get("light")):
        return FULL
    return Depth(False, (_LIGHT if is_kept else frozenset()) | (_GUARDED if is_guarded else frozenset()))
