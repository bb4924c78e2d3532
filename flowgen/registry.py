"""Finds models and policies by name, including those that other packages add by entry point."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pkgutil import resolve_name
from typing import TypeVar

from flowgen.errors import InputError, first_line

T = TypeVar("T")


class Registry(Mapping[str, T]):
    """Maps names to objects, each of which is imported when it is first asked for.

    `built_in` has flowgen's own entry points, as `module:attribute`. They are listed in the code
    so that a checkout works without being installed, and no package can replace them. Installed
    packages are searched only for a name that is not among them.
    """

    def __init__(self, group: str, built_in: Mapping[str, str]) -> None:
        self.group, self.built_in = group, built_in

    @cached_property
    def installed(self) -> dict[str, str]:
        """The entry points that other packages declare in this group."""
        from importlib.metadata import entry_points

        found = {point.name.lower(): point.value for point in entry_points(group=self.group)}
        return {name: found[name] for name in sorted(found.keys() - self.built_in.keys())}

    def __getitem__(self, name: str) -> T:
        if name in self.built_in:
            return resolve_name(self.built_in[name])
        target = self.installed[name]
        try:
            return resolve_name(target)
        except Exception as error:  # another package's import can raise anything
            raise InputError(
                f"Cannot load {name} from {target}: {first_line(error)}. Repair or uninstall the "
                "package that adds it."
            ) from error

    def __contains__(self, name: object) -> bool:
        return name in self.built_in or name in self.installed

    def __iter__(self) -> Iterator[str]:
        return iter((*self.built_in, *self.installed))

    def __len__(self) -> int:
        return len(self.built_in) + len(self.installed)
