import pytest
import torch
from safetensors.torch import save_file

from latentmill.encoders.weights.files import Weights
from latentmill.encoders.weights.vae_facts import LTX, full_scaling


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_vae_s_statistics_are_read_as_torch_reads_them(tmp_path, dtype):
    tensors = {"latents_mean": torch.tensor([0.1, -3.7]).to(dtype), "latents_std": torch.tensor([1.3, 0.02]).to(dtype)}
    save_file(tensors | {"other": torch.zeros(2)}, path := tmp_path / "vae.safetensors")
    weights, config = Weights(str(path), path, ""), {"_class_name": LTX}
    assert full_scaling(weights, config) == {name: values.tolist() for name, values in tensors.items()}
    path.write_bytes(path.read_bytes()[:-3])
    assert full_scaling(weights, config) is None
