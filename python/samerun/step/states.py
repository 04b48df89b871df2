"""The states of a step, and the events that move it on."""

from enum import Enum, auto


class State(Enum):
    FORWARD = auto()
    """No optimizer has finished, and backward is not running."""
    BACKWARD = auto()
    UPDATED = auto()
    """An optimizer has finished. Another may follow, or the script may yet copy master weights."""
    UPDATED_IN_BACKWARD = auto()


class Event(Enum):
    FORWARD_BEGINS = auto()
    BACKWARD_BEGINS = auto()
    BACKWARD_ENDS = auto()
    SOME_UPDATED = auto()
    """An optimizer has finished, and gradients or master weights still wait."""
    ALL_UPDATED = auto()
    OVER = auto()
    """A framework or an inference says so, or an optimizer begins that has already stepped."""
    SCRIPT_ENDS = auto()


def advance(state: State, event: Event) -> tuple[State, bool]:
    """The next state, and whether the step ends on the way there."""
    is_updated = state in (State.UPDATED, State.UPDATED_IN_BACKWARD)
    is_in_backward = state in (State.BACKWARD, State.UPDATED_IN_BACKWARD)
    fresh = State.BACKWARD if is_in_backward else State.FORWARD
    match event:
        case Event.FORWARD_BEGINS | Event.SCRIPT_ENDS:
            return fresh, is_updated
        case Event.BACKWARD_BEGINS:
            return State.BACKWARD, is_updated
        case Event.BACKWARD_ENDS:
            return State.UPDATED if is_updated else State.FORWARD, False
        case Event.SOME_UPDATED | Event.ALL_UPDATED if is_in_backward:
            return State.UPDATED_IN_BACKWARD, False
        case Event.SOME_UPDATED:
            return State.UPDATED, False
        case Event.ALL_UPDATED | Event.OVER:
            return fresh, True
