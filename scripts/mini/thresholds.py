"""Finding a preset's threshold, and writing fitted values into its file."""

from collections.abc import Callable

import yaml

from flowgen.config.presets import ROOT


def fit_threshold(share: Callable[[float], float], target: float, low: float, high: float) -> float:
    """The threshold between `low` and `high` whose share of computed work is nearest `target`."""
    shares = {}
    for _ in range(8):
        threshold = float(f"{(low * high) ** 0.5:.3g}")
        shares[threshold] = share(threshold)
        low, high = (threshold, high) if shares[threshold] > target else (low, threshold)
    best = min(shares, key=lambda threshold: abs(shares[threshold] - target))
    print(f"threshold {best} computes {shares[best]:.3f}, for {target:.3f}", flush=True)
    return best


def write_value(model: str, section: str, key: str, value: object) -> None:
    """Set a `cache.` value in one section of the model's file of presets."""
    path = ROOT / f"{model}.yaml"
    content = yaml.safe_load(path.read_bytes())
    content[section]["cache"][key] = value
    path.write_text(yaml.safe_dump(content, sort_keys=False, default_flow_style=None, width=200))
