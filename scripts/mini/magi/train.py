"""Train magi-mini from nothing: the VAE, then the transformer with its text encoder.

    python -m scripts.mini.magi.train flowgen/weights/magi-mini

It takes about 90 minutes on one core. Run `tune` afterwards: presets belong to weights.
"""

import argparse
import json
from pathlib import Path

from scripts.mini.magi.batches import encode_clips
from scripts.mini.magi.train_transformer import train_transformer
from scripts.mini.magi.train_vae import train_vae

# In the reference's schema, with only what flowgen needs beyond the tensors.
CONFIG = {
    "model_config": {"apply_layernorm_1p": True},
    "runtime_config": {
        "load": "transformer",
        "t5_pretrained": "t5",
        "vae_pretrained": "vae",
        "scale_factor": 1,
        "cfg_number": 1,
        "video_size_w": 128,
        "video_size_h": 128,
    },
    "engine_config": {"distill": True},
}


def train(folder: Path, seed: int, vae_steps: int, clips: int, steps: int) -> None:
    vae = train_vae(folder / "vae", vae_steps, seed)
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2) + "\n")
    train_transformer(folder, encode_clips(vae, clips, seed), steps, seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--vae-steps", type=int, default=2000)
    parser.add_argument("--clips", type=int, default=1600)
    parser.add_argument("--steps", type=int, default=9000)
    train(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
