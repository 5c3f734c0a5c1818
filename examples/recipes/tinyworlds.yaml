# tinyworlds on Zelda: AlmondGod/tinyworlds at a99f3a8. It stores the video tokens that the dynamics model trains on.
# Clone the repository, install einops, which it imports, and take `options` from the tokenizer's config.
#
#     windows = latentmill.Windows(latentmill.open("out/tinyworlds"), length=3)
#
# Differs: the original skips the file's first 1,000 frames, and loads only a share `preload_ratio` of it. PicoDoom has
# `stride: 2`.
#
# Missing: the latent actions, which a second model infers from the frames.
source:
  path: ../../data/zelda_frames.h5   # one long episode, whose frames have the tokenizer's size
store: ../../out
datasets:
  tinyworlds:
    encoder: python
    class: models.video_tokenizer:VideoTokenizer
    code: ../../third_party/tinyworlds
    options:
      frame_size: [64, 64]
      patch_size: 4
      embed_dim: 32
      num_heads: 8
      hidden_dim: 128
      num_blocks: 4
      latent_dim: 5
      num_bins: 4
    weights: ../../checkpoints/video_tokenizer/model_state_dict.pt
    method: tokenize
    time_stride: 1
    axes: {input: btchw, output: bt(hw)}
    precision: float32
    transforms:
      - normalize: {mean: 0.5, std: 0.5}
    clip: {frames: 4, stride: 4, hop: 1, last: drop}
