"""Says what to use in place of the names that SkyReels' script, diffusers and ComfyUI have.

The advice is written for the command line. In Python, `--set` is `overrides`.
"""

import re

# Each line of names is written without case and separators.
_ADVICE = {
    "numframes length framenum videolength": "Use --frames",
    "duration": "Use --seconds",
    "framerate": "Use --fps",
    "inferencesteps numinferencesteps numsteps samplesteps": "Use --steps",
    "cfg cfgscale guidancescale sampleguidescale": "Use --guidance",
    "negativeprompt nprompt": "Use --negative",
    "prompt positive positiveprompt": "Give the prompt or a batch's file with no option before it",
    "prompts promptfile": "For a file of prompts, use `flowgen batch FILE`",
    "resolution size videosize": "Use --width and --height; 540P is 960x544, and 720P 1280x720",
    "modelid task": "Use --model for a model's name, or --checkpoint for its weights",
    "ckpt ckptdir ckptname modelpath unetname configfile": "Use --checkpoint",
    "outdir outputdir savedir filenameprefix": "Use --output FILE.mp4, or --output-dir in a batch",
    "outputpath savefile": "Use --output",
    "imagepath startimage initimage": "Use --image",
    "lastimage": "Use --end-image",
    "videopath prefixvideopath": "Use --video",
    "mode": "Leave it out; --image or --video sets the mode",
    "generator noiseseed baseseed": "Use --seed",
    "batchsize numvideosperprompt": "Use --samples",
    "teacache useretsteps": "Use --policy teacache-slow or teacache-fast",
    "teacachethresh rell1thresh": "Use --policy teacache with --set cache.threshold=X",
    "offload offloadmodel lowvram blockswap": "Leave it out; --max-memory decides on offloading",
    "useusp": "One video takes one GPU. For many, use `flowgen batch --workers N`",
    "cpu": "Use --device cpu",
    "torchdtype weightdtype": "Use --dtype",
    "usesageattention": "Use --set engine.attention=sage",
    "causalattention": "Leave it out; sampler.attention=block_causal is the default",
    "sampleshift flowshift": "Use --set sampler.shift=X",
    "sampler samplername scheduler samplesolver": "Leave it out; each model has its own solver",
    "denoise strength": "Leave it out; --image and --video are continued, and not redrawn",
    "promptenhancer": "Leave it out; the prompt is read as it is, so write it in detail",
    "loras loraname lorapath lorascale lorastrength strengthmodel": "Use --lora FILE:STRENGTH",
    "clipname t5 textencoderpath": "Use --text-encoder",
    "vaename vaepath": "Use --vae",
    "aspectratio ar": "Use --aspect",
    "draft": "Only `generate` makes drafts. Here, use --policy auto with a high --speedup",
}
_SAMPLER_KEYS = ["ar_step", "causal_block_size", "base_num_frames", "overlap_history", "shift"]
_SAMPLER_KEYS += ["addnoise_condition", "window_size", "noise2clean_kvrange"]


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


ADVICE = {name: advice for names, advice in _ADVICE.items() for name in names.split()}
ADVICE |= {_bare(key): f"Use --set sampler.{key}=VALUE" for key in _SAMPLER_KEYS}


def advice_for(name: str) -> str | None:
    """Return a sentence on what replaces another tool's option, or None if it is not one."""
    advice = ADVICE.get(_bare(name))
    return advice and f"{advice}."


def advice_for_keyword(name: str) -> str | None:
    """Return the same advice with the options spelled as the Python API's keywords."""
    if not (advice := advice_for(name)):
        return None
    advice = re.sub(r"--set ([\w.]+)=(\w+)", r'overrides={"\1": \2}', advice)
    return re.sub(r"--([a-z-]+)", lambda option: option[1].replace("-", "_"), advice)
