# DINO-WM on PushT. Its loader is in docs/recipes.md.
#
# Differs: position embeddings are interpolated as in transformers, which may differ from the torch hub model. The
# actions are stored as they are. The original divides them by 100, which z-scoring cancels. An episode's last action
# leads to no frame, so the one window that holds it is left out.
source:
  path: ../../data/pusht/train   # obses/episode_000.mp4, rel_actions.pth and states.pth
  trust_pickle: true             # for seq_lengths.pkl. A pickle can run any code, so check where yours came from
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
