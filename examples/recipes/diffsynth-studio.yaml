# DiffSynth-Studio's training of Wan2.2-TI2V-5B: modelscope/DiffSynth-Studio at fed7b18. It stores the latents of each
# video's first frames, and its prompt. The model is conditioned on latent step 0, so that needs no field.
#
#     windows = latentmill.Windows(latentmill.open("out/diffsynth-studio"), length=12, scale=True, layout="cthw")
#
# Differs: the original cuts a shorter video to 1 + 4k frames. Here its last frame is repeated to fill one more step,
# which no window holds. Such videos need a smaller `length`.
#
# Missing: a size for each video by `--max_pixels`. The scripts for other models that set `fix_frame_rate` give a tie
# to the even frame, and `source.fps` gives it to the earlier one.
source:
  path: ../../data/videos
  manifest: metadata.csv
  cameras: {main: "{video}"}
  task: "{prompt}"
store: ../../out
datasets:
  diffsynth-studio:
    encoder: diffusers
    weights: Wan-AI/Wan2.2-TI2V-5B-Diffusers
    subfolder: vae
    precision: float32
    store_logvar: false
    transforms:
      - resize: {size: [480, 832], like: pillow, mode: bilinear, fit: cover, other_side: nearest}
      - center_crop: [480, 832]
      - normalize: {mean: 0.5, std: 0.5}
    clip: {frames: 49, count: 1}
    text: {weights: Wan-AI/Wan2.2-TI2V-5B-Diffusers, subfolder: text_encoder, max_length: 512, clean: true}
