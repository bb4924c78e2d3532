schema: 1
description: Reuses whole windows; closer to the plain video (derived)
cache:
  method: teacache
  threshold: 0.04
  signal: embedding
  residual: increment
  warmup_steps: 2
  finished_kv: last_step
  force_last: true
  nearly_clean: keep
tuned_for:
  parameters: 23899281936
  steps: 16
sources:
  threshold: Derived; none is published for this model. It is the 4.5B distilled preset's, times 4 for steps that are as much longer
  signal: MotionCache code (a8d2a47)
  residual: MotionCache code (a8d2a47)
  warmup_steps: Derived; the same share of the steps as on the 4.5B model
  finished_kv: MotionCache code (a8d2a47)
  force_last: MotionCache code (a8d2a47)
  nearly_clean: MotionCache code (a8d2a47)
