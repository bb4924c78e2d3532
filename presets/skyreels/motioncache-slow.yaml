schema: 1
description: Reuses chunks, then tokens; closer to the plain video
cache:
  method: motioncache
  threshold: 0.1
  signal: modulation
  polynomial: [-52186.2437, 9230.41404, -528.275948, 13.6987616, -0.0499875664]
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
  threshold: run_vbench.sh in the MotionCache code, unlabelled; it fits the paper's slow row
  signal: MotionCache code (a8d2a47)
  polynomial: SkyReels-V2 code (abed76f), fitted for 1.3B
  warmup_steps: MotionCache code (a8d2a47)
  force_last: MotionCache code (a8d2a47)
  finished_kv: MotionCache code (a8d2a47)
  alpha: MotionCache paper, and run_vbench.sh in its code
  phase1_computes: MotionCache paper, and run_vbench.sh in its code
  motion_source: MotionCache code (a8d2a47)
  vote: run_vbench.sh in the MotionCache code
  min_share: MotionCache code (a8d2a47)
