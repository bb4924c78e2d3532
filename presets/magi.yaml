auto:
  source: "Our choice: the same as on SkyReels"
published:
  cache: {signal: embedding, residual: increment}
  tuned_for: {parameters: 4459898128, steps: 64}

teacache:
  cache: {finished_kv: last_step, force_last: true, nearly_clean: keep}
teacache-slow:
  cache: {threshold: 0.01}
  sources:
    threshold: teacache_vbench.yaml in the FlowCache code
teacache-fast:
  cache: {threshold: 0.02}
  sources:
    threshold: allreuse_physicsiq.sh in the MotionCache code (da75b36)

flowcache:
  cache: {force_last: false, force_end: true, nearly_clean: drop}
  kv: {budget: 2, key_granularity: token, query_granularity: chunk, mix_lambda: 0.07}
  sources:
    budget: &vbench flowcache_vbench.yaml in the FlowCache code
    key_granularity: *vbench
    query_granularity: *vbench
    mix_lambda: *vbench
flowcache-slow:
  description: Reuses chunks, and sees the whole history compressed; closer to the plain video
  cache: {threshold: 0.01}
  sources:
    threshold: FlowCache paper, and flowcache_vbench.yaml in its code
flowcache-fast:
  description: Reuses chunks, and sees the whole history compressed; faster
  cache: {threshold: 0.015}
  sources:
    threshold: FlowCache paper, and config.yaml of a single run in its code

motioncache:
  cache:
    force_end: true
    nearly_clean: drop
    alpha: 0.5
    phase1_steps: 20
    motion_source: latent
    vote: false
    vote_rule: widen
    min_share: 0
  sources:
    force_end: MotionCache code (a8d2a47), which means to force it and repeats the last mask
    alpha: MotionCache paper
motioncache-slow:
  cache: {threshold: 0.0065}
  sources:
    threshold: addconfig/config.yaml in the MotionCache code
motioncache-fast:
  cache: {threshold: 0.015}
  sources:
    threshold: Derived; none is published. It fits the published cost
