schema: 1
description: The plain sampler; reuses nothing
cache:
  method: none
