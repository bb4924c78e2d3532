"""Objects that give their state as plain values and tensors, and take it back."""

from collections import defaultdict
from typing import Any, ClassVar

State = dict[str, Any]


class Stateful:
    """The names in `saved` are part of the stored format."""

    saved: ClassVar[tuple[str, ...]] = ()

    def state(self) -> State:
        return {name: state_of(getattr(self, name)) for name in self.saved}

    def restore(self, state: State) -> None:
        """Into an object that was made as the saved one was."""
        for name in self.saved:
            setattr(self, name, restored(getattr(self, name), state[name]))


def state_of(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: state_of(each) for key, each in value.items()}
    return value.state() if isinstance(value, Stateful) else value


def restored(fresh: Any, state: Any) -> Any:
    """A `defaultdict` makes the objects that its saved entries go into."""
    if isinstance(fresh, Stateful):
        fresh.restore(state)
    elif isinstance(fresh, defaultdict):
        fresh.update({key: restored(fresh[key], each) for key, each in state.items()})
    else:
        return state
    return fresh


def moved(value: Any, device: Any) -> Any:
    """With every tensor in it on `device`."""
    if isinstance(value, dict):
        return {key: moved(each, device) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(moved(each, device) for each in value)
    return value.to(device) if hasattr(value, "to") else value
