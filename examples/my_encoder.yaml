source:
  path: ../out/demo/episodes.h5   # from `latentmill demo`
store: ../out
datasets:
  own-model:
    encoder: python
    factory: my_encoder:load      # my_encoder.py, beside this file
    options: {width: 32}
    # weights: my_encoder.pt
