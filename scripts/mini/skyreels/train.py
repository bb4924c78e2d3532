"""Train skyreels-mini from nothing: the VAE, then the transformer with its text encoder.

    python -m scripts.mini.skyreels.train flowgen/weights/skyreels-mini

It takes about 90 minutes on two cores. Run `tune` afterwards: presets belong to weights.
"""

import argparse
import json
from pathlib import Path

from diffusers import UniPCMultistepScheduler

from scripts.mini.skyreels.dataset import encode_clips, subjects
from scripts.mini.skyreels.train_transformer import train_transformer
from scripts.mini.skyreels.train_vae import train_vae


def write_index(folder: Path) -> None:
    """The files that flowgen ignores and that diffusers needs to open the folder."""
    index = {
        "_class_name": "SkyReelsV2DiffusionForcingPipeline",
        "scheduler": ["diffusers", "UniPCMultistepScheduler"],
        "text_encoder": ["transformers", "UMT5EncoderModel"],
        "tokenizer": ["transformers", "PreTrainedTokenizerFast"],
        "transformer": ["diffusers", "SkyReelsV2Transformer3DModel"],
        "vae": ["diffusers", "AutoencoderKLWan"],
    }
    tokenizer = {"eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    for name, content in {"model_index": index, "tokenizer/tokenizer_config": tokenizer}.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2) + "\n")
    UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=8.0
    ).save_config(folder / "scheduler")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--vae-steps", type=int, default=3000)
    parser.add_argument("--clips", type=int, default=2400)
    parser.add_argument("--steps", type=int, default=7500)
    arguments = parser.parse_args()

    folder, seed = arguments.folder, arguments.seed
    train_vae(folder, arguments.vae_steps, seed)
    clips = encode_clips(folder, arguments.clips, seed)
    train_transformer(folder, clips, subjects(arguments.clips, seed), arguments.steps, seed)
    write_index(folder)


if __name__ == "__main__":
    main()
