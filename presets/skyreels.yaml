published:
  cache:
    signal: modulation
    polynomial: [-52186.2437, 9230.41404, -528.275948, 13.6987616, -0.0499875664]
  tuned_for: {parameters: 1435525696, steps: 50, sampler.shift: 8}
  sources:
    polynomial: SkyReels-V2 code (abed76f), fitted for 1.3B

teacache:
  cache: {force_last: false, finished_kv: exact, rewarm: true}
  tuned_for: {sampler.ar_step: 5, sampler.causal_block_size: 5}
  source: SkyReels-V2 code (abed76f)
  sources:
    signal: SkyReels-V2 code (abed76f), with retention steps on; that choice is derived
teacache-slow:
  cache: {threshold: 0.1}
  sources:
    threshold: Derived; none is published. SkyReels' help text pairs 0.1 with a doubling of speed
teacache-fast:
  cache: {threshold: 0.15}
  sources:
    threshold: Derived; none is published. The published costs fall as FlowCache's do from 0.1 to 0.15

flowcache:
  cache: {force_last: true}
flowcache-slow:
  cache: {threshold: 0.1}
  sources:
    threshold: FlowCache paper, and run_flowcache_slow.sh in its code
flowcache-fast:
  cache: {threshold: 0.15}
  sources:
    threshold: FlowCache paper, and run_flowcache_fast.sh in its code

motioncache:
  cache: {alpha: 0.6, phase1_computes: 6, motion_source: hidden, vote: true, min_share: 0.4}
  tuned_for: {sampler.causal_block_size: 5}
  sources:
    alpha: &paper MotionCache paper, and run_vbench.sh in its code
    phase1_computes: *paper
    vote: run_vbench.sh in the MotionCache code
motioncache-slow:
  cache: {threshold: 0.1}
  sources:
    threshold: run_vbench.sh in the MotionCache code, unlabelled; it fits the paper's slow row
motioncache-fast:
  cache: {threshold: 0.15}
  sources:
    threshold: Derived; none is published. It is FlowCache's fast value
