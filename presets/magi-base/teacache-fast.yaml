schema: 1
description: Reuses whole windows; faster (derived)
cache:
  method: teacache
  threshold: 0.02
  signal: embedding
  residual: increment
  warmup_steps: 5
  finished_kv: last_step
  force_last: true
tuned_for:
  parameters: 4459898128
  steps: 64
sources:
  threshold: Derived; none is published for this model. It is the 4.5B distilled preset's
  signal: MotionCache code (a8d2a47)
  residual: MotionCache code (a8d2a47)
  warmup_steps: MotionCache code (a8d2a47)
  finished_kv: MotionCache code (a8d2a47)
  force_last: MotionCache code (a8d2a47)
