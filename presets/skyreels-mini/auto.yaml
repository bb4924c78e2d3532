schema: 1
description: Plans its computed steps and predicts the rest; takes any --speedup
speedup: 3
cache:
  method: auto
sources:
  speedup: "Our choice: about the saving of the published fast presets"
