extends: magi-24b
published:
  cache: {warmup_steps: 3, nearly_clean: keep}
  tuned_for: {steps: 32}
  sources:
    nearly_clean: A base model has no second evaluation, so this has no effect
    threshold: Derived; none is published for this model. It is the 4.5B distilled preset's, times 2 for steps that are as much longer
motioncache:
  cache: {phase1_steps: 10}
teacache-slow:
  cache: {threshold: 0.02}
teacache-fast:
  cache: {threshold: 0.04}
flowcache-slow:
  cache: {threshold: 0.02}
flowcache-fast:
  cache: {threshold: 0.03}
motioncache-slow:
  cache: {threshold: 0.013}
motioncache-fast:
  cache: {threshold: 0.03}
