# V-JEPA 2-AC on raw DROID: facebookresearch/vjepa2 at c2963a4. It stores each frame's tokens. Its loader is in
# docs/recipes.md.
#
# The original trains on the `target_encoder` of vitg.pt. The models for transformers were converted from its `encoder`,
# so this job runs the repository's own class. Clone the repository, install timm, which it imports, and download
# vitg.pt from the link in its README.
#
# Compared with `DROIDVideoDataset`, `make_transforms`, `load_pretrained` and `forward_target` before its layer norm:
# two episodes of 720 × 1280, and a random `vit_tiny`.
#
# Differs: the original finds the left camera in each episode's JSON file, and here you list the serial numbers in
# `source.include`. The last layer norm is in the loader and not in the stored latents.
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
    encoder: python
    class: src.models.vision_transformer:vit_giant_xformers
    code: ../../third_party/vjepa2
    options: {img_size: 256, num_frames: 512, tubelet_size: 2, use_rope: true, uniform_power: true}
    weights: ../../checkpoints/vitg.pt
    weights_key: target_encoder
    unused_weights: [pos_embed]   # the model has rotary positions
    time_stride: 2
    first_step_frames: 2
    each_frame: true              # each frame is shown twice, as a clip of its own
    axes: {input: bcthw, output: b(thw)c}
    precision: float32
    transforms:
      - crop: [0, 154, 720, 972]   # of 720 × 1280: the centre, with an aspect ratio of 1.35
      - resize: {size: [256, 256], like: torch, mode: bilinear}
      - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
