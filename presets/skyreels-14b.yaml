extends: skyreels
published:
  cache:
    polynomial: [-303318.725, 49053.7029, -2655.30556, 58.7365115, -0.315583525]
  sources:
    threshold: Derived; it is the 1.3B preset's, since none is published for 14B
    polynomial: SkyReels-V2 code (abed76f), fitted for 14B
