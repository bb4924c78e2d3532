schema: 1
description: Reuses whole windows; closer to the plain video (derived)
cache:
  method: teacache
  threshold: 0.02
  signal: embedding
  residual: increment
  warmup_steps: 3
  finished_kv: last_step
  force_last: true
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
