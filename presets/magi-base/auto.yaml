schema: 1
description: Plans its computed steps and predicts the rest; takes any --speedup
speedup: 3
cache:
  method: auto
sources:
  speedup: "Our choice: the same as on SkyReels"
