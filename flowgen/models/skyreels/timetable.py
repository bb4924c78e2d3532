"""Everything that depends on the timestep alone, computed once for a video."""

from collections.abc import Sequence

from torch import Tensor, tensor

from flowgen.cache.signals import relative_change
from flowgen.models.skyreels.schedule import Window, distinct_timesteps
from flowgen.models.skyreels.settings import SkyReelsSettings
from flowgen.models.skyreels.transformer import Transformer


class TimeTable:
    def __init__(self, transformer: Transformer, settings: SkyReelsSettings) -> None:
        timesteps = distinct_timesteps(settings)
        self.rows = {timestep: row for row, timestep in enumerate(timesteps)}
        self.embeddings, self.modulations = transformer.time(tensor(timesteps), settings.fps)
        self.signals = self.modulations.cpu()  # so that a decision never waits for the device

    def embedding(self, timestep: int) -> Tensor:
        """`[1, 1, D]`"""
        return self._lookup(self.embeddings, [timestep])

    def modulation(self, timesteps: Sequence[int]) -> Tensor:
        """`[1, len(timesteps), 6, D]`"""
        return self._lookup(self.modulations, timesteps)

    def change(self, window: Window, chunk: int | None, index: int) -> float:
        """The caches' signal: how far the modulation has moved since the iteration before."""
        chunks = range(window.chunks) if chunk is None else [chunk]
        now, before = (
            self._lookup(self.signals, [window.timestep(each, at) for each in chunks])
            for at in (index, index - 1)
        )
        return relative_change(now, before)

    def _lookup(self, table: Tensor, timesteps: Sequence[int]) -> Tensor:
        rows = [self.rows[timestep] for timestep in timesteps]
        # One row is a view. A list of indices would be copied to the device, which waits for it.
        return table[None, rows[0], None] if len(rows) == 1 else table[None, rows]
