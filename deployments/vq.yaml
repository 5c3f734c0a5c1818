# VQ tokens of numbered frame shards. Export with: latentmill export out/tokens token_data/train --layout tokens
source:
  path: ../data/gameplay/train
store: ../out
datasets:
  tokens:
    encoder: vq
    weights: ../models/checkpoint_epoch_15.pt
