# LingBot-VA on RoboTwin: robbyant/lingbot-va at 7c6ffa9. It stores the latents of each camera and the text, for each
# span of `action_config`. Its loader is in docs/recipes.md.
#
# `latentmill export out/lingbot-va data/robotwin --layout lingbot` writes the files that its own loader reads.
#
# The project ships no extraction script, so this file follows its inference server. Compared with `_encode_obs` and
# `_get_t5_prompt_embeds` of `VA_Server`: three spans of 480 × 640, a random VAE and a random UMT5.
#
# Differs: the original cuts a span to 1 + 4k frames. Here the rest fills one more step, which the export leaves out.
#
# Missing from our loader, but not from the export: an item is a window and not a whole span, the poses are not made
# relative by quaternions, and the channels are not scattered into 30 slots.
source:
  path: ../../data/robotwin   # LeRobot v2.1, with `action_config` in meta/episodes.jsonl
  cameras:
    high: observation.images.cam_high
    left: observation.images.cam_left_wrist
    right: observation.images.cam_right_wrist
  frame_stride: 4             # LIBERO: 1, with both cameras at [128, 128]
store: ../../out
datasets:
  lingbot-va:
    encoder: diffusers
    weights: Wan-AI/Wan2.2-TI2V-5B-Diffusers
    subfolder: vae
    precision: float32
    store_logvar: false
    cameras:
      high: {resize: [256, 320]}
      left: {resize: [128, 160]}
      right: {resize: [128, 160]}
    fit: stretch
    kernel: bilinear
    antialias: false
    segments: action_config
    text:
      weights: Wan-AI/Wan2.2-TI2V-5B-Diffusers
      subfolder: text_encoder
      max_length: 512
      clean: true
