# NavDreams' three encodings, from one pass over the frames.
# Export each with: latentmill export out/e2e data/multitask --layout navdreams
#
# Compared with the script: `E2E`, `N3D` and `sequenceN3D` are `output: e2e`, `vae` and `sequence`, and `latentmill
# show` replaces the check mode. The sequence encoder has a sliding window, where the original repeats row 31's output
# for all later rows. latentmill uses the posterior's mean and no dropout.
source:
  path: ../data/multitask
store: ../out
datasets:
  e2e:
    encoder: navdreams
    weights: ../models/policy_ckpt.zip
    output: e2e
  n3d:
    encoder: navdreams
    weights: ../models/transformer_Salt
    output: vae
  sequence-n3d:
    encoder: navdreams
    weights: ../models/transformer_Salt
    output: sequence
