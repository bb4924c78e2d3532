"""An extra loss, early in training, that teaches some attention heads to follow the shape.

Left alone, the heads settle on averaging each place over time, and the shapes then stand still. A
head that looks along the direction of travel only pays off once it exists, so we ask for it.
"""

import torch
from torch import Tensor

from scripts.mini.scenes import DIRECTIONS

GRID = 8  # tokens per side
TOKENS_PER_FRAME = 0.5  # the shape's speed
# For each layer after the first has read the prompt, how many frames ahead its first heads look.
REACH = {1: (-2, 2), 2: (-4, 2), 3: (-2, 2), 4: (-2,)}
QUERIES = 24  # drawn for each layer and step


def heading(caption: str) -> tuple[int, int]:
    return next((DIRECTIONS[word] for word in caption.split() if word in DIRECTIONS), (0, 0))


def tracking_loss(layer: int, queries: Tensor, keys: Tensor, headings: Tensor, span: int) -> Tensor:
    """Cross-entropy between heads' attention and a blur around where the shape was or will be.

    `queries` and `keys` are `[B, heads, tokens, head_dim]`. `headings` is `[B, 2]`, as x and y, and
    zero where the caption gives no direction. A token sees up to the end of its `span` of tokens.
    """
    reach = torch.tensor(REACH[layer]).view(-1, 1, 1)
    tokens = torch.arange(keys.shape[2])
    chosen = torch.randperm(len(tokens))[:QUERIES]
    visible = tokens // span <= chosen[:, None] // span
    places = (tokens // GRID**2, tokens // GRID % GRID, tokens % GRID)
    frames, rows, columns = (place - place[chosen, None] for place in places)

    dx, dy = (TOKENS_PER_FRAME * frames * heading.view(-1, 1, 1, 1) for heading in headings.T)
    off_path = (columns - dx).square() + (rows - dy).square()
    target = torch.exp(-(frames - reach).square() / 1.3 - off_path / 0.4) * visible
    target = target * headings.any(1).view(-1, 1, 1, 1)

    heads = len(reach)
    logits = queries[:, :heads, chosen] @ keys[:, :heads].transpose(2, 3) / keys.shape[3] ** 0.5
    attention = logits.float().masked_fill(~visible, -1e4).log_softmax(-1)
    return -(target * attention).sum() / (target.sum() + 1)
