# DINO-WM on PushT: gaoyuezhou/dino_wm at 0a9492f. It stores each frame's patch tokens. Its loader is in
# docs/recipes.md.
#
# The original loads DINOv2 from torch.hub, which resizes its position embeddings in its own way. Without
# `like: torch_hub`, the same weights give latents that are 8% off.
#
# Compared with `PushTDataset` and `VWorldModel.encode_obs`, on the class of facebookresearch/dinov2 with the real
# weights: the latents and actions of two episodes of 224 × 224.
#
# Differs: the actions are stored as they are. The original divides them by 100, which z-scoring cancels. An episode's
# last action leads to no frame, so the one window that holds it is left out.
source:
  path: ../../data/pusht/train   # obses/episode_000.mp4, rel_actions.pth and states.pth
  trust_pickle: true             # for seq_lengths.pkl. A pickle can run any code, so check where yours came from
store: ../../out
datasets:
  dino-wm:
    encoder: vit
    weights: facebook/dinov2-small
    like: torch_hub
    output: patches
    precision: float32
    transforms:
      - resize: {size: 224, like: torchvision, mode: bilinear}
      - center_crop: [224, 224]
      - normalize: {mean: 0.5, std: 0.5}
      - resize: {size: 196, like: torchvision, mode: bilinear}
