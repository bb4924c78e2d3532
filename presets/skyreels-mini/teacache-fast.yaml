schema: 1
description: Reuses whole windows; faster
cache:
  method: teacache
  threshold: 0.0857
  signal: modulation
  polynomial: [2416.59, -878.745, 111.736, -4.83131, 0.0931396]
  warmup_steps: 5
  force_last: false
  finished_kv: exact
  rewarm: true
tuned_for:
  parameters: 1468224
  steps: 50
  sampler.shift: 8
  sampler.ar_step: 5
  sampler.causal_block_size: 5
sources:
  threshold: Fitted by scripts/mini/skyreels/tune.py, to compute the same share as the published preset
  signal: SkyReels-V2 code (abed76f), with retention steps on; that choice is derived
  polynomial: Fitted to the mini model by scripts/mini/skyreels/tune.py
  warmup_steps: SkyReels-V2 code (abed76f)
  force_last: SkyReels-V2 code (abed76f)
  finished_kv: SkyReels-V2 code (abed76f)
  rewarm: SkyReels-V2 code (abed76f)
