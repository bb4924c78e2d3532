"""The policies, by the name that `cache.method` takes."""

from flowgen.cache.auto import AutoSettings
from flowgen.cache.flowcache import FlowCacheSettings
from flowgen.cache.motioncache import MotionCacheSettings
from flowgen.cache.none import NoCacheSettings
from flowgen.cache.policy import PolicySettings
from flowgen.cache.teacache import TeaCacheSettings

METHODS: dict[str, type[PolicySettings]] = {
    "none": NoCacheSettings,
    "teacache": TeaCacheSettings,
    "flowcache": FlowCacheSettings,
    "motioncache": MotionCacheSettings,
    "auto": AutoSettings,
}
