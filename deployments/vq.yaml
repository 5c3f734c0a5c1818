# VQ tokens of numbered frame shards. Export with: latentmill export out/tokens token_data/train --layout tokens
#
# Compared with the script: sizes are read from the checkpoint, and keys that do not match are an error. Frames are
# resized if it records a training size, unless you set `resize: none`. The original puts `frames_10` before
# `frames_2`, so an existing `tokens.npy` may have another order.
source:
  path: ../data/gameplay/train
store: ../out
datasets:
  tokens:
    encoder: vq
    weights: ../models/checkpoint_epoch_15.pt
