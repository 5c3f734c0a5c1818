# Genie-Envisioner on a LeRobot dataset with three cameras: AgibotTech/Genie-Envisioner at 7e007c7. It stores a clip
# from every row, every frame alone as a memory frame, and the text. Its loader is in docs/recipes.md.
#
# Compared with `CustomLeRobotDataset`, `get_latents` with the sample's noise set to 0, and `get_text_conditions`: two
# clips and 56 memory frames of 480 × 640 for each camera, the repository's VAE class with random weights, and the
# real T5-small.
#
# Differs: the embeddings of the padding are zeros. The original's mask hides them too, unless it drops the text: it
# then keeps the mask of the real one. The actions are those of `action_type: absolute`.
#
# Missing: a window does not hold the four memory frames. The loader's `memory` has every frame encoded alone and
# unscaled, and the clip `7#40` starts at step 40 of `memory["7"]`. A window has the 48 action rows from its first
# frame to its last, where the original has 54 that start five rows earlier. Clips that run past an episode's end are
# left out. There is no colour jitter: `augment` stores a fixed number of views, with one strength and no change of
# hue.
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
    text:
      weights: Lightricks/LTX-Video
      subfolder: text_encoder
      max_length: 128
      masked: false     # T5 runs with no mask,
      keep_mask: true   # but the world model gets the real one
  genie-envisioner-memory:   # every frame as a clip of one
    encoder: diffusers
    weights: Lightricks/LTX-Video
    subfolder: vae
    precision: float32
    resize: [192, 256]
    fit: stretch
    kernel: bilinear
    each_frame: true
