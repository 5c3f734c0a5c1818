# Cosmos CV8x8x8 on extracted MineRL episodes. Export with: latentmill export out/minerl DIR --layout cosmos
#
# Compared with the script: `--chunk-size` is `chunk_frames`, and `input_resolution` is `resize`. The original's
# overlapping chunks repeat steps and lose context, so for 400 frames it gives 57 steps and latentmill 51. Missing
# actions or rewards get no file, where the original writes zeros. MineRL's actions are exported as a dict of tensors.
# Files are sorted numerically, and the range of float pixels is decided once for the source.
source:
  path: ../data/minerl
store: ../out
datasets:
  minerl:
    encoder: cosmos
    weights: nvidia/Cosmos-0.1-Tokenizer-CV8x8x8
    resize: [64, 64]
