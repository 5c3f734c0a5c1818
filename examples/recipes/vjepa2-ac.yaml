# V-JEPA 2-AC on raw DROID. See docs/recipes.md.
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
