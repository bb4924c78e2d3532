schema: 1
description: Reuses chunks, then tokens; closer to the plain video
cache:
  method: motioncache
  threshold: 0.1
  signal: modulation
  polynomial: [-303318.725, 49053.7029, -2655.30556, 58.7365115, -0.315583525]
  warmup_steps: 5
  force_last: false
  finished_kv: last_step
  alpha: 0.6
  phase1_computes: 6
  motion_source: hidden
  vote: true
  min_share: 0.4
tuned_for:
  parameters: 1435525696
  steps: 50
  sampler.shift: 8
  sampler.causal_block_size: 5
sources:
  threshold: Derived; it is the 1.3B preset's, since none is published for 14B
  signal: MotionCache code (a8d2a47)
  polynomial: SkyReels-V2 code (abed76f), fitted for 14B
  warmup_steps: MotionCache code (a8d2a47)
  force_last: MotionCache code (a8d2a47)
  finished_kv: MotionCache code (a8d2a47)
  alpha: MotionCache paper, and run_vbench.sh in its code
  phase1_computes: MotionCache paper, and run_vbench.sh in its code
  motion_source: MotionCache code (a8d2a47)
  vote: run_vbench.sh in the MotionCache code
  min_share: MotionCache code (a8d2a47)
