# Cosmos CV8x8x8 on extracted MineRL episodes. Export with: latentmill export out/minerl DIR --layout cosmos
source:
  path: ../data/minerl
store: ../out
datasets:
  minerl:
    encoder: cosmos
    weights: nvidia/Cosmos-0.1-Tokenizer-CV8x8x8
    resize: [64, 64]
