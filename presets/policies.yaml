# What each policy has on every model. A model's own file says what differs for it.
#
# A preset is merged from this file, from the file that the model's `extends`, and from the model's
# own. Within each file, `published` applies to TeaCache, FlowCache and MotionCache, a method's
# section to its slow and fast presets, and a preset's own section last.
#
# `sources` says where a value comes from. For a value that it does not list, that is `source`.
none:
  description: The plain sampler; reuses nothing
auto:
  description: Plans its computed steps and predicts the rest; takes any --speedup
  speedup: 3
  source: "Our choice: about the saving of the published fast presets"
published:
  cache: {warmup_steps: 5}
  source: MotionCache code (a8d2a47)
flowcache:
  cache: {finished_kv: last_step}
  source: FlowCache code (1fdfa57)
motioncache:
  cache: {finished_kv: last_step, force_last: false}
teacache-slow:
  description: Reuses whole windows; closer to the plain video
teacache-fast:
  description: Reuses whole windows; faster
flowcache-slow:
  description: Reuses chunks; closer to the plain video
flowcache-fast:
  description: Reuses chunks; faster
motioncache-slow:
  description: Reuses chunks, then tokens; closer to the plain video
motioncache-fast:
  description: Reuses chunks, then tokens; faster
