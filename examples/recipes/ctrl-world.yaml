# Ctrl-World on DROID: Robert-gyj/Ctrl-World at 4c713d1. It stores the posterior of every third frame of three cameras,
# and CLIP's text vector. Its loader is in docs/recipes.md.
#
# Compared with dataset_example/extract_latent.py, with the sample's noise set to 0, and with the lines of
# `Action_encoder2` that encode the text: two episodes of 180 × 320, a random VAE and a random CLIP.
#
# Differs: the original stores one sample of the posterior, and our loader draws a new one each time. The original
# also draws the spacing of `steps` for each item. For that, put one `Windows` for each spacing in a `Mixture`.
source:
  path: ../../data/droid   # LeRobot v2
  cameras: [observation.images.exterior_1_left, observation.images.exterior_2_left, observation.images.wrist_left]
  columns: [observation.state.cartesian_position, observation.state.gripper_position]
  frame_stride: 3
store: ../../out
datasets:
  ctrl-world:
    encoder: diffusers
    weights: stabilityai/stable-video-diffusion-img2vid
    subfolder: vae
    precision: float32
    resize: [192, 320]
    fit: stretch
    kernel: bilinear
    antialias: false
    text: {weights: openai/clip-vit-base-patch32, output: projected}
