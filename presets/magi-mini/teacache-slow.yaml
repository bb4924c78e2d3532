schema: 1
description: Reuses whole windows; closer to the plain video
cache:
  method: teacache
  threshold: 0.0121
  signal: embedding
  residual: increment
  warmup_steps: 5
  finished_kv: last_step
  force_last: true
  nearly_clean: keep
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
  nearly_clean: MotionCache code (a8d2a47)
