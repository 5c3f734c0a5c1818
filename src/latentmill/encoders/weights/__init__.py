"""Finding, hashing and loading checkpoints and factories."""
