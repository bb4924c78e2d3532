schema: 1
description: Reuses whole windows; faster
cache:
  method: teacache
  threshold: 0.15
  signal: modulation
  polynomial: [-303318.725, 49053.7029, -2655.30556, 58.7365115, -0.315583525]
  warmup_steps: 5
  force_last: false
  finished_kv: exact
  rewarm: true
tuned_for:
  parameters: 1435525696
  steps: 50
  sampler.shift: 8
  sampler.ar_step: 5
  sampler.causal_block_size: 5
sources:
  threshold: Derived; it is the 1.3B preset's, since none is published for 14B
  signal: SkyReels-V2 code (abed76f), with retention steps on; that choice is derived
  polynomial: SkyReels-V2 code (abed76f), fitted for 14B
  warmup_steps: SkyReels-V2 code (abed76f)
  force_last: SkyReels-V2 code (abed76f)
  finished_kv: SkyReels-V2 code (abed76f)
  rewarm: SkyReels-V2 code (abed76f)
