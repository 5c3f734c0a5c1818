# LeWorldModel on PushT. Export with: latentmill export out/pusht DIR --layout lewm
#
# Compared with the script: episodes are exported end to end with new offsets, and a last action of NaN is filled with
# the mean. Frames are resized to the training size unless you set `resize: none`. The precision is chosen by its
# measured error, where the original uses bfloat16 on a GPU.
source:
  path: ../data/pusht_expert_train.h5
store: ../out
datasets:
  pusht:
    encoder: lewm
    weights: quentinll/lewm-pusht
