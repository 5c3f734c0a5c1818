# LeWorldModel on PushT. Export with: latentmill export out/pusht DIR --layout lewm
source:
  path: ../data/pusht_expert_train.h5
store: ../out
datasets:
  pusht:
    encoder: lewm
    weights: quentinll/lewm-pusht
