# musubi-tuner's cache for Wan 2.1 image-to-video. Its loader is in docs/recipes.md.
#
# Differs: a caption goes in a JSON file as `task`, not in a `.txt`. A tick takes the nearest frame and not the next
# one, which is the same if the source's rate is a multiple of 16. Resized pixels are not rounded to bytes, and the
# side that is cropped can be one pixel shorter before the crop. The original enlarges with Lanczos, so set `kernel:
# lanczos` for small videos.
#
# Missing: size buckets (make a dataset for each), evenly spread clips, and the CLIP image tokens that Wan 2.1 also
# takes. Wan 2.2 needs no such tokens.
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
