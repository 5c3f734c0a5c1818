# V-JEPA 2-AC on raw DROID. Its loader is in docs/recipes.md.
#
# Differs: the original finds the left camera in each episode's JSON file, and here you list the serial numbers in
# `source.include`. The last layer norm is in the loader and not in the stored latents.
#
# Missing: actions. A window has its eight poses, so call the original's function for their differences in
# `transform`.
source:
  path: ../../data/droid_raw
  format: videos
  include: ["*/recordings/MP4/22008760"]   # replace with the serial numbers of your left cameras
  side_file: "{id}/../../../trajectory.h5"
  actions: none
  columns: [observation/robot_state/cartesian_position, observation/robot_state/gripper_position]
store: ../../out
datasets:
  vjepa2-ac:
    encoder: transformers
    weights: facebook/vjepa2-vitg-fpc64-256
    output: patches
    precision: float32
    each_frame: true
    crop: [0, 154, 720, 972]   # of 720 × 1280: the centre, with an aspect ratio of 1.35
    resize: [256, 256]
    fit: stretch
    kernel: bilinear
    antialias: false
