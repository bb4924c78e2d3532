"""How the Wan 2.1 VAE's layers are stacked."""

from functools import partial
from itertools import pairwise

from torch import nn

from flowgen.models.geometry import LATENT_CHANNELS
from flowgen.models.skyreels.causal import (
    Attention,
    Convolution,
    Downsample,
    Norm,
    Residual,
    Step,
    Upsample,
)
from flowgen.models.skyreels.vae_config import VaeConfig

LAST = 3  # of the four sizes


class Middle(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(Residual(width, width) for _ in range(2))
        self.attentions = nn.ModuleList([Attention(width)])

    @property
    def layers(self) -> list[nn.Module]:
        return [self.resnets[0], self.attentions[0], self.resnets[1]]


class Encoder(nn.Module):
    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        widths = [config.base_dim * factor for factor in (1, *config.dim_mult)]
        self.conv_in, self.down_blocks = Convolution(3, widths[0], 3), nn.ModuleList()
        for size, (before, after) in enumerate(pairwise(widths)):
            self.down_blocks += _residuals(before, after, config.num_res_blocks)
            if size < LAST:
                self.down_blocks.append(Downsample(after, in_time=size > 0))
        self.mid_block, self.norm_out = Middle(widths[-1]), Norm(widths[-1])
        self.conv_out = Convolution(widths[-1], 2 * LATENT_CHANNELS, 3)


class Decoder(nn.Module):
    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        widths = [config.width * factor for factor in reversed(config.dim_mult)]
        self.conv_in, self.mid_block = Convolution(LATENT_CHANNELS, widths[0], 3), Middle(widths[0])
        self.up_blocks = nn.ModuleList()
        for size, width in enumerate(widths):
            before = widths[size - 1] // 2 if size else width
            parts = {"resnets": nn.ModuleList(_residuals(before, width, config.blocks))}
            if size < LAST:
                parts["upsamplers"] = nn.ModuleList([Upsample(width, in_time=size < 2)])
            self.up_blocks.append(nn.ModuleDict(parts))
        self.norm_out, self.conv_out = Norm(widths[-1]), Convolution(widths[-1], 3, 3)


class Wan(nn.Module):
    """Each half is two lists of layers: one sees whole frames, and one can work on tiles."""

    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder = Encoder(config), Decoder(config)
        self.quant_conv = Convolution(2 * LATENT_CHANNELS, 2 * LATENT_CHANNELS, 1)
        self.post_quant_conv = Convolution(LATENT_CHANNELS, LATENT_CHANNELS, 1)

        moments, pixels = (
            partial(half.conv_out, norm=half.norm_out) for half in (encoder, decoder)
        )
        ups = (m for m in decoder.up_blocks.modules() if isinstance(m, Residual | Upsample))
        self.from_pixels: list[Step] = [encoder.conv_in, *encoder.down_blocks]
        self.to_latents: list[Step] = [*encoder.mid_block.layers, moments, self.quant_conv]
        self.from_latents: list[Step] = [self.post_quant_conv, decoder.conv_in]
        self.from_latents += decoder.mid_block.layers
        self.to_pixels: list[Step] = [*ups, pixels]


def _residuals(before: int, after: int, count: int) -> list[Residual]:
    return [Residual(after if number else before, after) for number in range(count)]
