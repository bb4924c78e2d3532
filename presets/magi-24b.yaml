extends: magi
auto:
  speedup: 2
  source: "Our choice: the model takes few steps to begin with"
published:
  derived: true
  cache: {warmup_steps: 2}
  tuned_for: {parameters: 23899281936, steps: 16}
  sources:
    threshold: Derived; none is published for this model. It is the 4.5B distilled preset's, times 4 for steps that are as much longer
    warmup_steps: &share Derived; the same share of the steps as on the 4.5B model
flowcache:
  kv: {budget: 1, query_granularity: frame}
  sources:
    budget: &single config.yaml of a single run in the FlowCache code, which takes less memory
    query_granularity: *single
motioncache:
  cache: {phase1_steps: 5}
  sources:
    phase1_steps: *share
teacache-slow:
  cache: {threshold: 0.04}
teacache-fast:
  cache: {threshold: 0.08}
flowcache-slow:
  cache: {threshold: 0.04}
flowcache-fast:
  cache: {threshold: 0.06}
motioncache-slow:
  cache: {threshold: 0.026}
motioncache-fast:
  cache: {threshold: 0.06}
