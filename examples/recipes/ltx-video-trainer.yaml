# LTX-Video-Trainer with the bucket 768x768x25: Lightricks/LTX-Video-Trainer at 31b1273. It stores what
# process_videos.py and process_captions.py do: the latents of each video's first frames, and its caption.
#
#     windows = latentmill.Windows(
#         latentmill.open("out/ltx-video-trainer"),
#         length=3,
#         scale=True,
#         transform=lambda batch: batch | {"latents": batch["latents"].flatten(1, 2)},
#     )
#
# Differs: the original stores one sample of the posterior, and the loader draws a new one each time. A video that is
# too short fails here, and is skipped there. The text's rows behind its mask are zeros here.
#
# Missing: `--remove-llm-prefixes` and random crops. For `--id-token`, set `text.template`.
source:
  path: ../../data/videos
  manifest: dataset.json
  cameras: {main: "{media_path}"}
  task: "{caption}"
store: ../../out
datasets:
  ltx-video-trainer:
    encoder: diffusers
    weights: Lightricks/LTX-Video-0.9.5   # the VAE of 0.9.5 to 0.9.7
    subfolder: vae
    precision: float32
    transforms:
      - resize: {size: [768, 768], like: torchvision, mode: bicubic, fit: cover}
      - center_crop: {size: [768, 768], like: transformers}   # of an odd margin, the smaller half comes first
      - clamp
      - normalize: {mean: 0.5, std: 0.5}
    clip: {frames: 25, count: 1, last: drop}
    text: {weights: Lightricks/LTX-Video, subfolder: text_encoder, max_length: 256, masked: false, keep_mask: true}
