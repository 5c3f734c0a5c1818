# Cosmos-Predict2's action-conditioned training on Bridge: nvidia-cosmos/cosmos-predict2 at 661da47. Its tokenizer has
# the architecture of Wan 2.1's VAE. The actions are the moves of the gripper in its own frame:
#
#     def moves(columns):
#         delta = latentmill.PoseDelta("state", "euler_xyz", output="euler_xyz")
#         return np.dstack([20 * delta(columns)[..., :6], columns["continuous_gripper_state"][:, 1:]])
#
#     windows = latentmill.Windows(
#         latentmill.open("out/cosmos-predict2"), length=3, derive={"actions": moves}, scale=True, layout="cthw"
#     )
#
# For `accumulate_action`, add `origin="start"`. The original's text embeddings are zeros, so none are stored. A clip
# from every row is a lot to encode and store: run `latentmill estimate`, and raise `hop` if need be.
#
# Differs: for frames of another size, rounding down can give the next byte on a GPU.
source:
  path: ../../data/bridge/videos/train   # 0/rgb.mp4
  format: camera_folders
  side_file: ../../annotation/train/{id}.json
  actions: none
  columns: [state, continuous_gripper_state]
store: ../../out
datasets:
  cosmos-predict2:
    encoder: diffusers
    weights: nvidia/Cosmos-Predict2-2B-Video2World
    subfolder: vae
    precision: float32
    store_logvar: false
    transforms:
      - resize: {size: [480, 640], like: torchvision, mode: bilinear}
      - round: down
      - normalize: {mean: 0.5, std: 0.5}
    clip: {frames: 13, hop: 1, last: drop}
