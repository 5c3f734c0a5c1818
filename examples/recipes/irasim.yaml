# IRASim on Bridge. See docs/recipes.md.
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
