schema: 1
description: Reuses chunks; faster
cache:
  method: flowcache
  threshold: 0.119
  signal: modulation
  polynomial: [2416.59, -878.745, 111.736, -4.83131, 0.0931396]
  warmup_steps: 5
  force_last: true
  finished_kv: last_step
tuned_for:
  parameters: 1468224
  steps: 50
  sampler.shift: 8
sources:
  threshold: Fitted by scripts/mini/skyreels/tune.py, to compute the same share as the published preset
  signal: FlowCache code (1fdfa57)
  polynomial: Fitted to the mini model by scripts/mini/skyreels/tune.py
  warmup_steps: FlowCache code (1fdfa57)
  force_last: FlowCache code (1fdfa57)
  finished_kv: FlowCache code (1fdfa57)
