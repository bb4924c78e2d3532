"""The public names for a package that adds a policy or a model. See docs/extending.md."""

from flowgen.attention.layout import CacheAccess, CacheShape
from flowgen.caching.costs import Iteration, IterationCost
from flowgen.caching.policy import (
    Accumulator,
    Decisions,
    Policy,
    PolicySettings,
    ReuseSettings,
    Signals,
    ThresholdSettings,
)
from flowgen.config.resolve import Constraint
from flowgen.config.schema import Settings
from flowgen.models.base import (
    MODELS,
    ChunkScheduler,
    Footprint,
    Generation,
    MemorySavings,
    Model,
    ModelRunner,
    ModelSpec,
    RunContext,
    Segment,
    VideoPlan,
)
from flowgen.state import Stateful

__all__ = [
    "MODELS",
    "Accumulator",
    "CacheAccess",
    "CacheShape",
    "ChunkScheduler",
    "Constraint",
    "Decisions",
    "Footprint",
    "Generation",
    "Iteration",
    "IterationCost",
    "MemorySavings",
    "Model",
    "ModelRunner",
    "ModelSpec",
    "Policy",
    "PolicySettings",
    "ReuseSettings",
    "RunContext",
    "Segment",
    "Settings",
    "Signals",
    "Stateful",
    "ThresholdSettings",
    "VideoPlan",
]
