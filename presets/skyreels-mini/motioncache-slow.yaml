schema: 1
description: Reuses chunks, then tokens; closer to the plain video
cache:
  method: motioncache
  threshold: 0.0822
  signal: modulation
  polynomial: [2416.59, -878.745, 111.736, -4.83131, 0.0931396]
  warmup_steps: 5
  force_last: false
  finished_kv: last_step
  alpha: 0.6
  phase1_computes: 6
  motion_source: hidden
  vote: true
  min_share: 0.4
tuned_for:
  parameters: 1468224
  steps: 50
  sampler.shift: 8
  sampler.causal_block_size: 5
sources:
  threshold: Fitted by scripts/mini/skyreels/tune.py, to compute the same share as the published preset
  signal: MotionCache code (a8d2a47)
  polynomial: Fitted to the mini model by scripts/mini/skyreels/tune.py
  warmup_steps: MotionCache code (a8d2a47)
  force_last: MotionCache code (a8d2a47)
  finished_kv: MotionCache code (a8d2a47)
  alpha: MotionCache paper, and run_vbench.sh in its code
  phase1_computes: MotionCache paper, and run_vbench.sh in its code
  motion_source: MotionCache code (a8d2a47)
  vote: run_vbench.sh in the MotionCache code
  min_share: MotionCache code (a8d2a47)
