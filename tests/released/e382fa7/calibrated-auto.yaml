schema: 1
description: auto, calibrated on skyreels-mini
speedup: 2.0
cache:
  method: auto
  finished_kv: exact
  nearly_clean: keep
  extrapolate: true
  correct: true
  emphasis:
  - 1
  - 4
  - 1
  max_reuses: null
tuned_for:
  parameters: 1468224
  steps: 16
  guidance: 3.0
  sampler.shift: 8.0
  sampler.causal_block_size: 5
sources:
  finished_kv: As in auto
  nearly_clean: As in auto
  extrapolate: As in auto
  correct: As in auto
  emphasis: Fitted by flowgen calibrate
  max_reuses: As in auto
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
    frames: 37
    width: 32
    height: 32
    fps: 24
    steps: 16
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
  psnr: 41.19
  trials:
  - change: {}
    psnr:
    - 31.77
    fewer_flops: 2.06
    kept: true
  - change:
      cache.emphasis:
      - 4
      - 2
      - 1
    psnr:
    - 31.97
    fewer_flops: 2.06
    kept: true
  - change:
      cache.emphasis:
      - 16
      - 4
      - 1
    psnr:
    - 32.12
    fewer_flops: 2.06
    kept: false
  - change:
      cache.emphasis:
      - 1
      - 2
      - 4
    psnr:
    - 39.91
    fewer_flops: 2.05
    kept: true
  - change:
      cache.emphasis:
      - 1
      - 4
      - 1
    psnr:
    - 41.19
    fewer_flops: 2.06
    kept: true
  - change:
      cache.emphasis:
      - 4
      - 1
      - 4
    psnr:
    - 37.39
    fewer_flops: 2.06
    kept: false
