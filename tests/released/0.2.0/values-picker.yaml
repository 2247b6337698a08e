picker:
  services: [default/podpick-picker]   # in the pool's namespace
  plain: true
