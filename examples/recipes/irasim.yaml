# IRASim on Bridge. Its loader is in docs/recipes.md.
#
# This file follows IRASim's live encoding, since the script for its published latents is not public.
source:
  path: ../../data/bridge/videos/train   # 0/rgb.mp4
  format: camera_folders
  side_file: ../../annotation/train/{id}.json
store: ../../out
datasets:
  irasim:
    encoder: diffusers
    weights: stabilityai/stable-diffusion-xl-base-1.0
    subfolder: vae
    precision: float32
    resize: [256, 320]
    fit: stretch
    kernel: bilinear
