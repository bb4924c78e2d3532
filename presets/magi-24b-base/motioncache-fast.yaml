schema: 1
description: Reuses chunks, then tokens; faster (derived)
cache:
  method: motioncache
  threshold: 0.03
  signal: embedding
  residual: increment
  warmup_steps: 3
  finished_kv: last_step
  force_last: false
  force_end: true
  alpha: 0.5
  phase1_steps: 10
  motion_source: latent
  vote: false
  vote_rule: widen
  min_share: 0
tuned_for:
  parameters: 23899281936
  steps: 32
sources:
  threshold: Derived; none is published for this model. It is the 4.5B distilled preset's, times 2 for steps that are as much longer
  signal: MotionCache code (a8d2a47)
  residual: MotionCache code (a8d2a47)
  warmup_steps: Derived; the same share of the steps as on the 4.5B model
  finished_kv: MotionCache code (a8d2a47)
  force_last: MotionCache code (a8d2a47)
  force_end: MotionCache code (a8d2a47), which means to force it and repeats the last mask
  alpha: MotionCache paper
  phase1_steps: Derived; the same share of the steps as on the 4.5B model
  motion_source: MotionCache code (a8d2a47)
  vote: MotionCache code (a8d2a47)
  vote_rule: MotionCache code (a8d2a47)
  min_share: MotionCache code (a8d2a47)
