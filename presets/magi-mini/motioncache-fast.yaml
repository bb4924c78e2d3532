schema: 1
description: Reuses chunks, then tokens; faster
cache:
  method: motioncache
  threshold: 0.0171
  signal: embedding
  residual: increment
  warmup_steps: 5
  finished_kv: last_step
  force_last: false
  force_end: true
  nearly_clean: drop
  alpha: 0.5
  phase1_steps: 20
  motion_source: latent
  vote: false
  vote_rule: widen
  min_share: 0
tuned_for:
  parameters: 1119204
  steps: 64
sources:
  threshold: Fitted by scripts/mini/magi/tune.py, to save the same share as the published preset
  signal: MotionCache code (a8d2a47)
  residual: MotionCache code (a8d2a47)
  warmup_steps: MotionCache code (a8d2a47)
  finished_kv: MotionCache code (a8d2a47)
  force_last: MotionCache code (a8d2a47)
  force_end: MotionCache code (a8d2a47), which means to force it and repeats the last mask
  nearly_clean: MotionCache code (a8d2a47)
  alpha: MotionCache paper
  phase1_steps: MotionCache code (a8d2a47)
  motion_source: MotionCache code (a8d2a47)
  vote: MotionCache code (a8d2a47)
  vote_rule: MotionCache code (a8d2a47)
  min_share: MotionCache code (a8d2a47)
