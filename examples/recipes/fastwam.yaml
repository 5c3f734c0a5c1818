# FastWAM on RoboTwin. Its loader is in docs/recipes.md.
#
# A clip from every row is a lot to encode and store: run `latentmill estimate`, and raise `hop` if need be.
#
# Missing: clips that start in an episode's last 32 rows, which the original pads. A window has the states at its
# three latent steps, not all 32.
source:
  path: ../../data/robotwin   # LeRobot
  cameras:
    high: observation.images.cam_high
    left: observation.images.cam_left_wrist
    right: observation.images.cam_right_wrist
store: ../../out
datasets:
  fastwam:
    encoder: diffusers
    weights: Wan-AI/Wan2.2-TI2V-5B-Diffusers
    subfolder: vae
    precision: float32
    cameras:                  # LIBERO: two cameras at [224, 224], tiled in one row
      high: {resize: [[240, 320], [256, 320]]}
      left: {resize: [[240, 320], [128, 160]]}
      right: {resize: [[240, 320], [128, 160]]}
    fit: stretch
    kernel: bilinear
    tile: [[high], [left, right]]
    clip: {frames: 9, stride: 4, hop: 1, last: pad}
    text:
      weights: Wan-AI/Wan2.2-TI2V-5B-Diffusers
      subfolder: text_encoder
      max_length: 128
      clean: true
      template: "A video recorded from a robot's point of view executing the following instruction: {task}"
