# IRASim on Bridge: bytedance/IRASim at c72b6da. It stores each frame's posterior. Its loader is in docs/recipes.md.
#
# This file follows IRASim's live encoding, since the script for its published latents is not public.
#
# Compared with `Dataset_3D` and the lines of main.py that encode, with the sample's noise set to 0: two episodes of
# 480 × 640, and a random VAE.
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
