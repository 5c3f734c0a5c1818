# JEPA-WM on PushT: facebookresearch/jepa-wms at 6eafb14, with the AdaLN config of configs/vjepa_wm/pt_sweep. It stores
# the patches of torch.hub's DINOv2, which resizes its position embeddings in its own way.
#
#     windows = latentmill.Windows(
#         latentmill.open("out/jepa-wms"),
#         offsets={"latents": [0, 5, 10, 15], "actions": range(20)},
#         normalize=["actions"],
#         stats={"actions": {"mean": [-0.87, 0.68], "std": [20.19, 20.02]}},  # the original's, times 100
#         transform=lambda batch: batch | {"actions": batch["actions"].unflatten(1, (4, 5)).flatten(2)},
#     )
#
# Differs: an episode's last action leads to no frame, so the one window that holds it is left out. The original keeps
# the central square of a frame that is not square, so add a `center_crop` for those.
#
# Missing from the loader: `proprio`, which is the first two channels of `states`, and `velocities`.
source:
  path: ../../data/pusht_noise/train   # obses/episode_000.mp4, rel_actions.pth, states.pth and velocities.pth
  trust_pickle: true                   # for seq_lengths.pkl. A pickle can run any code, so check where yours came from
store: ../../out
datasets:
  jepa-wms:
    encoder: vit
    weights: facebook/dinov2-small
    like: torch_hub
    output: patches
    precision: float32
    transforms:
      - resize: {size: [224, 224], like: torch, mode: bilinear}
      - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
