"""The public names for a package that adds to flowgen. See docs/extending.md."""

from flowgen.attention.layout import CacheAccess, CacheShape, Eviction, MoveSinks, RollingWindow
from flowgen.attention.plugged import (
    AttentionCall,
    AttentionKernel,
    EvictionRule,
    History,
    attention_flops,
)
from flowgen.caching.costs import Iteration, IterationCost, WindowCosts
from flowgen.caching.estimators import Estimator, ResidualPredictor, Step, VelocityPredictor
from flowgen.caching.policy import (
    Accumulator,
    BudgetPlanner,
    Decisions,
    Policy,
    PolicySettings,
    ReuseSettings,
    Signals,
    ThresholdSettings,
)
from flowgen.caching.predictors import ChunkStepper, Predictor
from flowgen.config.parts import Parts
from flowgen.config.resolve import Constraint
from flowgen.config.schema import LATENT_CHANNELS, SPACE_STRIDE, Settings
from flowgen.config.timed_prompts import prompt_changes
from flowgen.config.validation import Section
from flowgen.errors import InputError
from flowgen.io.hub import Repository
from flowgen.io.inputs import NO_INPUTS, InputFrames
from flowgen.models.base import MODELS, ModelSpec, trimming_warning
from flowgen.models.dit import Activations, Copies, DitShape
from flowgen.models.network import (
    Decode,
    DecodesAhead,
    DecodesAlone,
    Decoding,
    Generation,
    Model,
    Segment,
    Steerable,
)
from flowgen.models.passes import ChunkScheduler, Needed, Pass, Share, Work
from flowgen.models.plan import VideoPlan
from flowgen.models.resources import (
    Footprint,
    MemorySavings,
    RunnerMemory,
    Workload,
    chunk_runner_memory,
)
from flowgen.models.runner import ModelRunner, RunContext
from flowgen.models.toy import check_toy
from flowgen.state import Stateful

__all__ = [
    "LATENT_CHANNELS",
    "MODELS",
    "NO_INPUTS",
    "SPACE_STRIDE",
    "Accumulator",
    "Activations",
    "AttentionCall",
    "AttentionKernel",
    "BudgetPlanner",
    "CacheAccess",
    "CacheShape",
    "ChunkScheduler",
    "ChunkStepper",
    "Constraint",
    "Copies",
    "Decisions",
    "Decode",
    "DecodesAhead",
    "DecodesAlone",
    "Decoding",
    "DitShape",
    "Estimator",
    "Eviction",
    "EvictionRule",
    "Footprint",
    "Generation",
    "History",
    "InputError",
    "InputFrames",
    "Iteration",
    "IterationCost",
    "MemorySavings",
    "Model",
    "ModelRunner",
    "ModelSpec",
    "MoveSinks",
    "Needed",
    "Parts",
    "Pass",
    "Policy",
    "PolicySettings",
    "Predictor",
    "Repository",
    "ResidualPredictor",
    "ReuseSettings",
    "RollingWindow",
    "RunContext",
    "RunnerMemory",
    "Section",
    "Segment",
    "Settings",
    "Share",
    "Signals",
    "Stateful",
    "Steerable",
    "Step",
    "ThresholdSettings",
    "VelocityPredictor",
    "VideoPlan",
    "WindowCosts",
    "Work",
    "Workload",
    "attention_flops",
    "check_toy",
    "chunk_runner_memory",
    "prompt_changes",
    "trimming_warning",
]
