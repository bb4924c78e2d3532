"""The transformer's share of one video: its noise, its conditioning and its account."""

import torch
from torch import Tensor

from flowgen.engine.run import Run
from flowgen.models.geometry import LATENT_CHANNELS, SPACE_STRIDE
from flowgen.models.skyreels.cost import Cost
from flowgen.models.skyreels.denoiser import Video
from flowgen.models.skyreels.forecast import forecast
from flowgen.models.skyreels.layer import TextKeys
from flowgen.models.skyreels.sampler import WindowSampler
from flowgen.models.skyreels.schedule import Window, chunk_frames, plan_windows
from flowgen.models.skyreels.settings import SkyReelsSettings
from flowgen.models.skyreels.timetable import TimeTable
from flowgen.models.skyreels.transformer import Transformer
from flowgen.resume.stateful import State, Stateful


class Sampling(Stateful):
    """`prompts` has the text encoder's rows for each of `settings.texts`."""

    def __init__(
        self, transformer: Transformer, settings: SkyReelsSettings, prompts: list[Tensor], run: Run
    ) -> None:
        self.prompts, self.run, times = prompts, run, TimeTable(transformer, settings)
        self.video = Video(settings, transformer, run, times, {})
        self.video.texts[0] = self._text(0)
        self.cost = Cost(transformer.config, settings, self.video.texts[0][0].keys.shape[2])
        self.generator = torch.Generator("cpu").manual_seed(settings.seed)
        run.begin(forecast(self.cost, times), self.cost.setup())

    def state(self) -> State:
        """Between windows. The next one's overlap comes from the decoded frames."""
        return {"noise": self.generator.get_state()}

    def restore(self, state: State) -> None:
        self.generator.set_state(state["noise"])

    def window(
        self, number: int, window: Window, prefix: Tensor | None, end: Tensor | None = None
    ) -> Tensor:
        """The window's clean latents. Its KV store is freed on return, for the decoder's use."""
        frames = window.frames - window.suffix
        latents = self.draw(frames)
        if window.suffix and end is not None:
            latents = torch.cat([latents, end], dim=1)
        if prefix is not None:
            given = window.prefix * window.block
            latents[:, :given] = prefix[:, :given]
        sampler = WindowSampler(self.video, window, latents, self._spans(number, window))
        for iteration, passes in sampler.run(self.draw, self.run.steering(number)):
            self.run.record(number, self.cost.entry(window, iteration, passes))
        if window.prefix_noise and isinstance(self.run.noise_of, SkyReelsSettings):
            # Later windows' noise follows these draws, of which fewer steps make fewer.
            for _ in range(plan_windows(self.run.noise_of)[number].iterations - window.iterations):
                self.draw(window.prefix * window.block)
        return latents[:, :frames]

    def draw(self, frames: int) -> Tensor:
        """One call on the CPU for each draw, so that a seed means the same on every device."""
        settings = self.video.settings
        size = (settings.height // SPACE_STRIDE, settings.width // SPACE_STRIDE)
        noise = torch.randn(LATENT_CHANNELS, frames, *size, generator=self.generator)
        return noise.to(self.run.device)

    def _spans(self, number: int, window: Window) -> list[int]:
        """The prompt of each chunk. Only their text keys stay on the device."""
        settings, texts = self.video.settings, self.video.texts
        spans = list(map(settings.span_of, chunk_frames(settings, number, window)))
        for span in texts.keys() - spans:
            del texts[span]
        texts |= {span: self._text(span) for span in {*spans} - texts.keys()}
        return spans

    def _text(self, span: int) -> list[TextKeys]:
        """All have the rows of the longest, so that every chunk costs the same."""
        branches, longest = self.video.settings.branches, max(map(len, self.prompts))
        own = self.prompts[span + branches - 1 if span else 0]
        return self.video.transformer.text([own, *self.prompts[1:branches]], longest)
