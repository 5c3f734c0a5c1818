# Navigation World Models on RECON: facebookresearch/nwm at 3f6cd8e. A window has four frames of context and the 64
# after them. Row i of its actions is the move from the last frame of context to the frame i + 1 ahead:
#
#     def moves(columns):
#         xy, yaw = columns["position"][:, 3:] / 0.25, columns["yaw"][:, 3:]  # in units of RECON's waypoint spacing
#         poses = np.dstack([xy, np.zeros((*xy.shape[:2], 3)), yaw])
#         return latentmill.PoseDelta("pose", "euler_xyz", origin="start")({"pose": poses})[..., [0, 1, 5]]
#
#     windows = latentmill.Windows(
#         latentmill.open("out/nwm"),
#         offsets={"latents": range(-3, 65)},
#         derive={"actions": moves},
#         scale=True,
#         normalize={"actions": "minmax"},
#         stats={"actions": {"min": [-2.5, -4, -1], "max": [5, 4, 1]}},  # the yaw stays as it is
#         layout="tchw",
#     )
#
# Differs: the original crops frames to 4:3, which its prepared data already is. For other frames, add a `center_crop`.
#
# Missing: the original draws four goals for each item, also among the 64 frames before. Draw them in a `transform`.
source:
  path: ../../data/recon   # <trajectory>/0.jpg and on, with traj_data.pkl
  manifest: ../../data_splits/recon/train/traj_names.txt
  cameras: {main: "{id}"}
  side_file: "{id}/traj_data.pkl"
  trust_pickle: true       # a pickle can run any code, so check where yours came from
  actions: none
store: ../../out
datasets:
  nwm:
    encoder: diffusers
    weights: stabilityai/sd-vae-ft-ema
    precision: float32
    transforms:
      - resize: {size: [224, 224], like: pillow, mode: bilinear}
      - normalize: {mean: 0.5, std: 0.5}
