schema: 1
description: Reuses whole windows; closer to the plain video
cache:
  method: teacache
  threshold: 0.1
  signal: modulation
  polynomial: [-52186.2437, 9230.41404, -528.275948, 13.6987616, -0.0499875664]
  warmup_steps: 5
  force_last: false
  finished_kv: exact
  rewarm: true
tuned_for:
  parameters: 1468224
  steps: 50
  sampler.shift: 8
  sampler.ar_step: 5
  sampler.causal_block_size: 5
sources:
  threshold: Derived; none is published. SkyReels' help text pairs 0.1 with a doubling of speed
  signal: SkyReels-V2 code (abed76f), with retention steps on; that choice is derived
  polynomial: SkyReels-V2 code (abed76f), fitted for 1.3B
  warmup_steps: SkyReels-V2 code (abed76f)
  force_last: SkyReels-V2 code (abed76f)
  finished_kv: SkyReels-V2 code (abed76f)
  rewarm: SkyReels-V2 code (abed76f)
