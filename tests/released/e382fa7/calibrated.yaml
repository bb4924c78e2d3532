schema: 1
description: flowcache, calibrated on skyreels-mini
speedup: 2.0
cache:
  method: flowcache
  finished_kv: last_step
  nearly_clean: keep
  threshold: 0.316
  signal: modulation
  residual: hidden
  polynomial:
  - 2416.59
  - -878.745
  - 111.736
  - -4.83131
  - 0.0931396
  warmup_steps: 1
  force_last: true
  force_end: false
tuned_for:
  parameters: 1468224
  steps: 8
  guidance: 3.0
  sampler.shift: 8.0
  sampler.causal_block_size: 5
sources:
  finished_kv: As in flowcache-slow
  nearly_clean: As in flowcache-slow
  threshold: Fitted by flowgen calibrate, and unused while the preset has a speedup
  signal: As in flowcache-slow
  residual: As in flowcache-slow
  polynomial: As in flowcache-slow
  warmup_steps: Fitted by flowgen calibrate
  force_last: As in flowcache-slow
  force_end: As in flowcache-slow
fitted_on:
  version: 0.1.0
  checkpoint: flowgen/weights/skyreels-mini
  prompts:
  - prompt: a red circle moves left over grass
    seed: 0
  settings:
    model: skyreels-mini
    prompt_at: []
    negative: ''
    frames: 17
    width: 32
    height: 32
    fps: 24
    steps: 8
    guidance: 3.0
    speedup: null
    max_memory: null
    lossless: false
    image: null
    end_image: null
    video: null
    keep_clip: false
    engine:
      attention: auto
      compile: false
      fp8: false
      resume: true
      host_memory: null
      ffn_slices: null
      offload_kv: null
      offload_weights: null
      decode_tile: null
    sampler:
      attention: block_causal
      causal_block_size: 5
      ar_step: 5
      base_num_frames: 97
      overlap_history: 17
      addnoise_condition: 20
      shift: 8
  psnr: 29.42
  trials:
  - change: {}
    psnr: []
    fewer_flops: null
    kept: false
  - change:
      cache.warmup_steps: 1
    psnr:
    - 29.42
    fewer_flops: 1.95
    kept: true
  - change:
      cache.warmup_steps: 2
    psnr:
    - 25.58
    fewer_flops: 1.95
    kept: false
  - change:
      cache.warmup_steps: 3
    psnr:
    - 24.16
    fewer_flops: 1.95
    kept: false
  - change:
      cache.polynomial: null
    psnr:
    - 29.42
    fewer_flops: 1.95
    kept: false
