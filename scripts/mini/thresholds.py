"""Finding a preset's threshold, and writing fitted values into its file."""

import re
from collections.abc import Callable, Mapping

from flowgen.settings.presets import ROOT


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


def write_values(model: str, policy: str, values: Mapping[str, object]) -> None:
    path = ROOT / model / f"{policy}.yaml"
    text = path.read_text()
    for key, value in values.items():  # the first match is the value, the second its source
        text = re.sub(rf"(?m)^  {key}: .*", f"  {key}: {value}", text, count=1)
    path.write_text(text)
