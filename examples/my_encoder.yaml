source:
  path: data/episodes
store: out
datasets:
  mine:
    encoder: python
    factory: my_encoder:load   # my_encoder.py, beside this file
    weights: my_encoder.pt
    options: {width: 32}
