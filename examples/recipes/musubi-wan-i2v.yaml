# musubi-tuner's cache for Wan 2.1 image-to-video. See docs/recipes.md.
source:
  path: ../../data/videos   # clip.mp4, with {"task": "its caption"} in clip.json
  fps: 16
store: ../../out
datasets:
  musubi-wan-i2v:
    encoder: diffusers
    weights: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
    subfolder: vae
    precision: float32
    resize: [480, 832]
    fit: crop
    kernel: area
    clip: {frames: 81, last: drop}   # chunks. For the head alone, add `count: 1`; for a sliding window, `hop`
    condition: first_frame
    text:
      weights: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
      subfolder: text_encoder
      max_length: 512
      clean: true
