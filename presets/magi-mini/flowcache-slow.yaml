schema: 1
description: Reuses chunks, and sees the whole history compressed; closer to the plain video
cache:
  method: flowcache
  threshold: 0.0101
  signal: embedding
  residual: increment
  warmup_steps: 5
  finished_kv: last_step
  force_last: false
  force_end: true
  nearly_clean: drop
kv:
  budget: 2
  key_granularity: token
  query_granularity: chunk
  mix_lambda: 0.07
tuned_for:
  parameters: 1119204
  steps: 64
sources:
  threshold: Fitted by scripts/mini/magi/tune.py, to save the same share as the published preset
  signal: FlowCache code (1fdfa57)
  residual: FlowCache code (1fdfa57)
  warmup_steps: FlowCache code (1fdfa57)
  finished_kv: FlowCache code (1fdfa57)
  force_last: FlowCache code (1fdfa57)
  force_end: FlowCache code (1fdfa57)
  nearly_clean: FlowCache code (1fdfa57)
  budget: flowcache_vbench.yaml in the FlowCache code
  key_granularity: flowcache_vbench.yaml in the FlowCache code
  query_granularity: flowcache_vbench.yaml in the FlowCache code
  mix_lambda: flowcache_vbench.yaml in the FlowCache code
