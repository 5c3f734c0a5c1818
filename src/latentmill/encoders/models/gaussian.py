"""The `gaussian` encoder: a small convolutional VAE's posterior, for frames of 64 x 64."""

from collections.abc import Mapping

from torch import Tensor, nn

from latentmill.encoders.encoder import Encoder, Model
from latentmill.encoders.weights.checkpoint import Checkpoint, read_file
from latentmill.transforms.model_input import ModelInput

DEFAULT_CLAMP = (-6.0, 2.0)


class Posterior(nn.Module):
    def __init__(self, checkpoint: Checkpoint, clamp: tuple[float, float]) -> None:
        super().__init__()
        at = checkpoint.prefix_of("to_latent.weight")
        width = checkpoint.shape(f"{at}enc.0.weight", 4)[0]
        widths = (3, width, 2 * width, 4 * width, 8 * width)
        self.features = checkpoint.relu_convs(f"{at}enc", widths, kernels=(4,) * 4, strides=(2,) * 4, padding=1)
        outputs = checkpoint.shape(f"{at}to_latent.weight", 2)[0]
        self.to_latent = checkpoint.linear(f"{at}to_latent", widths[-1] * 4 * 4, outputs // 2 * 2)
        self.clamp = clamp
        checkpoint.check_all_used(f"{at}enc.")

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        # A sample would freeze one draw of the noise into every epoch.
        mu, logvar = self.to_latent(self.features(pixels)).chunk(2, dim=1)
        return {"mu": mu, "logvar": logvar.clamp(*self.clamp)}


def load(model: Model) -> Encoder:
    content = read_file(model.weights)
    config = content.get("cfg") if isinstance(content, Mapping) else None
    clamp = config.get("logvar_clamp") if isinstance(config, Mapping) else getattr(config, "logvar_clamp", None)
    posterior = Posterior(Checkpoint.of(content, model.weights, "gaussian"), clamp or DEFAULT_CLAMP)
    return Encoder(posterior, ModelInput((64, 64), is_only_size=True), batch_pixels=64 * 64 * 64)
