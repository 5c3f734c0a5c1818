"""The encoder of Wan's video VAE, versions 2.1 and 2.2. Qwen-Image's VAE has the same layers."""
