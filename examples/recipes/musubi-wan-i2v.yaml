# musubi-tuner's cache for Wan 2.1 image-to-video: kohya-ss/musubi-tuner at 30c658c. It stores each chunk's latents,
# the first frame's condition and CLIP tokens, and the text. Its loader is in docs/recipes.md.
#
# The CLIP tokens come from the repository's own class. Clone it, install its requirements, and download the file below
# from Wan-AI/Wan2.1-I2V-14B-480P. Its package can only be imported on a machine with a GPU.
#
# Compared with the files that `VideoDataset` and both `encode_and_save_batch` functions write: three chunks of five
# frames from videos of 720 × 1280 and 720 × 1276, on the repository's VAE, CLIP and UMT5 classes with random weights.
#
# Differs: this job takes every frame, as the original does without `source_fps`. With that option it takes the next
# frame at each tick, and `source.fps: 16` takes the nearest, which is the same only if the source's rate is a multiple
# of 16. The original enlarges with Pillow, so set `like: pillow, mode: lanczos` for small videos. Where the side that
# is cropped comes to exactly half a pixel, the original rounds it up, and we round it to even.
#
# Missing: size buckets (make a dataset for each), and evenly spread clips.
source:
  path: ../../data/videos   # clip.mp4, with its caption in clip.txt
store: ../../out
datasets:
  musubi-wan-i2v:
    encoder: diffusers
    weights: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
    subfolder: vae
    precision: float32
    store_logvar: false
    transforms:
      - resize: {size: [480, 832], like: opencv, mode: area, fit: cover, other_side: nearest}
      - center_crop: {size: [480, 832], like: transformers}
      - normalize: {mean: 0.5, std: 0.5}
    clip: {frames: 81, last: drop}   # chunks. For the head alone, add `count: 1`; for a sliding window, `hop`
    condition: first_frame
    extra:
      image_tokens:   # leave this out for Wan 2.2
        frames: [0]
        encoder: python
        class: musubi_tuner.wan.modules.clip:VisionTransformer
        code: ../../third_party/musubi-tuner/src
        options: {patch_size: 14, dim: 1280, out_dim: 1024, num_heads: 16, num_layers: 31, activation: gelu}
        weights: ../../checkpoints/models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth
        weights_key: visual
        unused_weights: [transformer.31]   # Wan takes the tokens before the last of the 32 blocks
        precision: float32
        transforms:
          - resize: {size: [480, 832], like: opencv, mode: area, fit: cover, other_side: nearest}
          - center_crop: {size: [480, 832], like: transformers}
          - resize: {size: [224, 224], like: torch, mode: bicubic}
          - normalize: {mean: [0.48145466, 0.4578275, 0.40821073], std: [0.26862954, 0.26130258, 0.27577711]}
    text:
      weights: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
      subfolder: text_encoder
      max_length: 512
      clean: true
