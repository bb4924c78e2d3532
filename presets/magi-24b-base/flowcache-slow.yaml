schema: 1
description: Reuses chunks, and sees the whole history compressed; closer to the plain video (derived)
cache:
  method: flowcache
  threshold: 0.02
  signal: embedding
  residual: increment
  warmup_steps: 3
  finished_kv: last_step
  force_last: false
  force_end: true
kv:
  budget: 1
  key_granularity: token
  query_granularity: frame
  mix_lambda: 0.07
tuned_for:
  parameters: 23899281936
  steps: 32
sources:
  threshold: Derived; none is published for this model. It is the 4.5B distilled preset's, times 2 for steps that are as much longer
  signal: FlowCache code (1fdfa57)
  residual: FlowCache code (1fdfa57)
  warmup_steps: Derived; the same share of the steps as on the 4.5B model
  finished_kv: FlowCache code (1fdfa57)
  force_last: FlowCache code (1fdfa57)
  force_end: FlowCache code (1fdfa57)
  budget: config.yaml of a single run in the FlowCache code, which takes less memory
  key_granularity: flowcache_vbench.yaml in the FlowCache code
  query_granularity: config.yaml of a single run in the FlowCache code, which takes less memory
  mix_lambda: flowcache_vbench.yaml in the FlowCache code
