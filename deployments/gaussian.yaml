# A convolutional VAE's posterior on stacked episodes.
# Export with: latentmill export out/posterior data/train --layout gaussian
source:
  path: ../data/train
store: ../out
datasets:
  posterior:
    encoder: gaussian
    weights: ../models/vae.pt
