# Genie-Envisioner on a LeRobot dataset with three cameras. See docs/recipes.md.
source:
  path: ../../data/robot
store: ../../out
datasets:
  genie-envisioner:
    encoder: diffusers
    weights: Lightricks/LTX-Video
    subfolder: vae
    precision: float32
    resize: [192, 256]
    fit: stretch
    kernel: bilinear
    clip: {frames: 9, stride: 6, hop: 1, last: pad}
    text: {weights: Lightricks/LTX-Video, subfolder: text_encoder, max_length: 128, masked: false}
  genie-envisioner-memory:   # every frame as a clip of one
    encoder: diffusers
    weights: Lightricks/LTX-Video
    subfolder: vae
    precision: float32
    resize: [192, 256]
    fit: stretch
    kernel: bilinear
    each_frame: true
