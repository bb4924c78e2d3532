"""Saves and restores objects as plain values and tensors, like a torch `state_dict`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

State = dict[str, Any]


class Stateful:
    """An object whose state a run saves, to resume after an interruption.

    `saved` lists the attributes to save. Their names are part of the stored format, so where an
    attribute is called otherwise, `saved` maps the stored name to it. The values may be numbers,
    text and tensors, or lists, tuples and dicts of those. A value may also be another stateful
    object, or a `defaultdict` that creates such objects, but no other container of them.
    """

    saved: ClassVar[tuple[str, ...] | Mapping[str, str]] = ()

    def state(self) -> State:
        return {key: state_of(getattr(self, name)) for key, name in self._attributes()}

    def restore(self, state: State) -> None:
        """Load a state into this object, which must be constructed as the saved one was."""
        for key, name in self._attributes():
            setattr(self, name, restored(getattr(self, name), state[key]))

    def _attributes(self) -> Iterable[tuple[str, str]]:
        saved = self.saved
        return saved.items() if isinstance(saved, Mapping) else zip(saved, saved, strict=True)


def state_of(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: state_of(each) for key, each in value.items()}
    return value.state() if isinstance(value, Stateful) else value


def restored(fresh: Any, state: Any) -> Any:
    """Return `fresh` with `state` loaded. A `defaultdict` creates the objects for saved entries."""
    if isinstance(fresh, Stateful):
        fresh.restore(state)
    elif isinstance(fresh, defaultdict):
        fresh.update({key: restored(fresh[key], each) for key, each in state.items()})
    else:
        return state
    return fresh


def to_device(value: Any, device: Any) -> Any:
    """Return a copy of a nested value with every tensor moved to `device`."""
    if isinstance(value, dict):
        return {key: to_device(each, device) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(to_device(each, device) for each in value)
    return value.to(device) if hasattr(value, "to") else value
