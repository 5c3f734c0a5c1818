# DINO-WM on PushT. See docs/recipes.md.
source:
  path: ../../data/pusht/train/obses   # episode_000.mp4, with `action` and `state` in episode_000.npz
store: ../../out
datasets:
  dino-wm:
    encoder: vit
    weights: facebook/dinov2-small
    output: patches
    precision: float32
    resize: [224, [196, 196]]
    fit: crop
    kernel: bilinear
    normalize: {mean: 0.5, std: 0.5}
