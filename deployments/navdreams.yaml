# NavDreams' three encodings, from one pass over the frames.
# Export each with: latentmill export out/e2e data/multitask --layout navdreams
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
