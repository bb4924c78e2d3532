schema: 1
description: Plans its computed steps and predicts the rest; takes any --speedup
speedup: 2
cache:
  method: auto
sources:
  speedup: "Our choice: the model takes few steps to begin with"
