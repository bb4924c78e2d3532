schema: 1
description: Reuses chunks; faster
cache:
  method: flowcache
  threshold: 0.15
  signal: modulation
  polynomial: [-303318.725, 49053.7029, -2655.30556, 58.7365115, -0.315583525]
  warmup_steps: 5
  force_last: true
  finished_kv: last_step
tuned_for:
  parameters: 1435525696
  steps: 50
  sampler.shift: 8
sources:
  threshold: Derived; it is the 1.3B preset's, since none is published for 14B
  signal: FlowCache code (1fdfa57)
  polynomial: SkyReels-V2 code (abed76f), fitted for 14B
  warmup_steps: FlowCache code (1fdfa57)
  force_last: FlowCache code (1fdfa57)
  finished_kv: FlowCache code (1fdfa57)
