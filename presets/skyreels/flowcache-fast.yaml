schema: 1
description: Reuses chunks; faster
cache:
  method: flowcache
  threshold: 0.15
  signal: modulation
  polynomial: [-52186.2437, 9230.41404, -528.275948, 13.6987616, -0.0499875664]
  warmup_steps: 5
  force_last: true
  finished_kv: last_step
tuned_for:
  parameters: 1435525696
  steps: 50
  sampler.shift: 8
sources:
  threshold: FlowCache paper, and run_flowcache_fast.sh in its code
  signal: FlowCache code (1fdfa57)
  polynomial: SkyReels-V2 code (abed76f), fitted for 1.3B
  warmup_steps: FlowCache code (1fdfa57)
  force_last: FlowCache code (1fdfa57)
  finished_kv: FlowCache code (1fdfa57)
