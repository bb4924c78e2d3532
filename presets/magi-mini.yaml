extends: magi
published:
  tuned_for: {parameters: 1119204}
  sources:
    threshold: Fitted by scripts/mini/magi/tune.py, to save the same share as the published preset
teacache-slow:
  cache: {threshold: 0.0121}
teacache-fast:
  cache: {threshold: 0.0223}
flowcache-slow:
  cache: {threshold: 0.0101}
flowcache-fast:
  cache: {threshold: 0.0159}
motioncache-slow:
  cache: {threshold: 0.00573}
motioncache-fast:
  cache: {threshold: 0.0171}
