# DreamZero on DROID with Wan 2.1: dreamzero0/dreamzero at ab790c1. It stores the latents of the three tiled cameras,
# the first frame's condition and CLIP tokens, and the text. For CLIP, clone the repository, install torchvision and
# einops, which it imports, and download the file below from Wan-AI/Wan2.1-I2V-14B-480P.
#
#     windows = latentmill.Windows(latentmill.open("out/dreamzero"), length=8, scale=True, layout="cthw")
#
# Differs: the pixels are those of the original's evaluation. Its training crops at random and jitters the colours,
# which `augment` comes close to. It cuts a clip anew for each item, and draws one of three instructions, of which this
# job takes the first. Rounding down can give the next byte on a GPU.
#
# Missing: the four constant mask channels before `condition`, and the joint actions relative to each block's state.
source:
  path: ../../data/droid_lerobot
  cameras:
    left: observation.images.exterior_image_1_left
    right: observation.images.exterior_image_2_left
    wrist: observation.images.wrist_image_left
store: ../../out
datasets:
  dreamzero:
    encoder: diffusers
    weights: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
    subfolder: vae
    precision: float32
    store_logvar: false
    transforms: &exterior
      - center_crop: 0.95
      - resize: {size: [176, 320], like: torchvision, mode: bilinear}
      - round: down
      - normalize: {mean: 0.5, std: 0.5}
    cameras: &cameras
      left: {}
      right: {}
      wrist:
        transforms:
          - center_crop: 0.95
          - resize: {size: [176, 320], like: torchvision, mode: bilinear}
          - round: down
          - resize: {size: [176, 640], like: torch, mode: nearest}   # each column twice
          - normalize: {mean: 0.5, std: 0.5}
    tile: &tile [[wrist], [left, right]]
    clip: {frames: 33, stride: 3, starts: 8}
    condition: first_frame
    extra:
      clip_tokens:
        frames: [0]
        encoder: python
        class: groot.vla.model.dreamzero.modules.wan_video_image_encoder:WanImageEncoder
        code: ../../third_party/dreamzero
        weights: ../../checkpoints/models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth
        unused_weights: [textual]
        method: encode_image   # it resizes the tiled frame itself
        time_stride: 1
        axes: {input: btchw, output: (bt)nc}
        precision: float32
        transforms: *exterior
        cameras: *cameras
        tile: *tile
    text:
      weights: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
      subfolder: text_encoder
      max_length: 512
      lowercase: true
      clean: true
      template: >-
        A multi-view video shows that a robot {task} The video is split into three views: The top view shows the camera
        view from the robot's wrist, the bottom-left view shows the camera view from the left exterior camera, and the
        bottom-right view shows the camera view from the right exterior camera. During training, one of the two bottom
        exterior views may be a black screen (dropped view). The robot {task}
