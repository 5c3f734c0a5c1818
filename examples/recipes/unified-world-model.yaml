# Unified World Model on DROID: WEIRDLabUW/unified-world-model at 677560e. It stores the latents of the future frames.
# An item spans 19 rows, of which the last two are encoded, and the original divides its scaled latents by 3:
#
#     windows = latentmill.Windows(
#         latentmill.open("out/unified-world-model"),
#         offsets={"latents": [17, 18], "actions": range(1, 17)},
#         scale=True,
#         normalize={"actions": "minmax"},
#         layout="cthw",
#         join_cameras="stack",
#         transform=lambda batch: batch | {"latents": batch["latents"] / 3},
#     )
#
# Differs: the pixels are those of the original's evaluation. Its training crops at random and jitters the colours,
# which `augment` comes close to.
#
# Missing: the two current frames. They go through a ResNet that is trained, so they cannot be stored as latents.
source:
  path: ../../data/droid/buffer.zarr   # as its convert_dataset_zarr.py writes it
  cameras: [obs.exterior_image_1_left, obs.exterior_image_2_left, obs.wrist_image_left]
store: ../../out
datasets:
  unified-world-model:
    encoder: diffusers
    weights: stabilityai/sdxl-vae
    precision: float32
    transforms:
      - resize: {size: [240, 320], like: torchvision, mode: bilinear}
      - center_crop: [224, 224]
      - normalize: {mean: 0.5, std: 0.5}
