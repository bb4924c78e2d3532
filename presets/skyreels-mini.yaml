extends: skyreels
published:
  cache: {polynomial: [2416.59, -878.745, 111.736, -4.83131, 0.0931396]}
  tuned_for: {parameters: 1468224}
  sources:
    threshold: Fitted by scripts/mini/skyreels/tune.py, to compute the same share as the published preset
    polynomial: Fitted to the mini model by scripts/mini/skyreels/tune.py
teacache-slow:
  cache: {threshold: 0.0669}
teacache-fast:
  cache: {threshold: 0.0857}
flowcache-slow:
  cache: {threshold: 0.0857}
flowcache-fast:
  cache: {threshold: 0.119}
motioncache-slow:
  cache: {threshold: 0.0822}
motioncache-fast:
  cache: {threshold: 0.114}
