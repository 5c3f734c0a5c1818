# FastWAM on RoboTwin: yuantianyuan01/FastWAM at 45d8e14. It stores a clip of the three tiled cameras from every row,
# and the text. Its loader is in docs/recipes.md.
#
# That is a lot to encode and store: run `latentmill estimate`, and raise `hop` if need be.
#
# Compared with `RobotVideoDataset`, its processor, and the repository's own VAE, text model and tokenizer classes with
# random weights: the latents, text and actions of three clips of 480 × 640. PyAV read the frames in place of its copy
# of LeRobot.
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
    store_logvar: false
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
