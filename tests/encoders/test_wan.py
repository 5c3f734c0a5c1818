import functools
import weakref

import pytest
import torch
from diffusers import AutoencoderKLQwenImage, AutoencoderKLWan
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from latentmill.core.errors import JobError
from latentmill.encoders.models.wan.network import WanEncoder
from latentmill.encoders.weights.checkpoint import Checkpoint
from support.needs import DEVICES

VERSIONS = {"2.1": {}, "2.2": {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}}


@pytest.fixture(autouse=True)
def in_float32():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@functools.cache
def tiny(version):
    torch.manual_seed(0)
    kind = AutoencoderKLQwenImage if version == "qwen" else AutoencoderKLWan
    vae = kind(base_dim=6, z_dim=3, **VERSIONS.get(version, {})).eval().requires_grad_(False)
    for weight in vae.parameters():  # the norms' scales start at one, where a mix-up would not show
        weight += 0.05 * torch.randn_like(weight)
    return vae


def ours(version, tensors=None):
    return WanEncoder(Checkpoint(tensors or tiny(version).state_dict(), "vae.pth", "wan"))


def random_video(clips, frames, height, width):
    return torch.rand(clips, frames, 3, height, width, generator=torch.Generator().manual_seed(frames)) * 2 - 1


def assert_equals_diffusers(outputs, vae, video, atol=1e-4):
    posterior = vae.encode(video.transpose(1, 2)).latent_dist
    for name, expected in (("mu", posterior.mean), ("logvar", posterior.logvar)):
        torch.testing.assert_close(outputs[name].cpu().float(), expected.movedim(1, -1), atol=atol, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("version", VERSIONS)
@settings(max_examples=6)
@example(clips=2, sides=(17, 35), first=0, later=[1, 2], winograd=False)
@example(clips=2, sides=(35, 17), first=2, later=[2], winograd=True)
@given(
    clips=st.integers(1, 3),
    sides=st.tuples(st.integers(8, 35), st.integers(8, 35)),
    first=st.integers(0, 3),
    later=st.lists(st.integers(1, 3), max_size=2),
    winograd=st.sampled_from([None, False, True]),
)
def test_any_chunks_of_any_batch_equal_diffusers(device, version, clips, sides, first, later, winograd):
    encoder, state = ours(version).to(device), {}
    encoder.use_winograd(winograd)
    lengths = [1 + 4 * first, *(4 * steps for steps in later)]
    video = random_video(clips, sum(lengths), *(side + -side % encoder.multiple for side in sides))
    parts = [encoder(chunk.to(device), state) for chunk in video.split(lengths, dim=1)]
    outputs = {name: torch.cat([part[name] for part in parts], dim=1) for name in parts[0]}
    assert_equals_diffusers(outputs, tiny(version), video)


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("version", VERSIONS)
def test_autocast_keeps_every_activation_in_half_precision(device, version):
    encoder, video, state = ours(version).to(device), random_video(2, 9, 16, 16), {}
    with torch.autocast("cuda", torch.float16):
        outputs = encoder(video.to(device), state)
    assert [name for name, past in state.items() if past.dtype != torch.float16] == ["encoder.conv_in"]
    assert_equals_diffusers(outputs, tiny(version), video, atol=0.05)


def test_qwen_image_is_a_batch_of_first_frames():
    images = random_video(3, 1, 16, 24)
    assert_equals_diffusers(ours("qwen")(images, {}), tiny("qwen"), images)


def test_logvar_is_clamped():
    tensors = tiny("2.1").state_dict() | {"quant_conv.bias": torch.tensor([99.0, 0, 0, 99, -99, 0])}
    outputs = ours("2.1", tensors)(random_video(1, 1, 8, 8), {})
    assert outputs["logvar"].flatten()[:2].tolist() == [20, -30]
    assert outputs["mu"].max() > 90


@pytest.mark.parametrize("version", VERSIONS)
def test_a_clip_and_its_condition_continue_from_one_state(version):
    encoder, video, state = ours(version), random_video(1, 9, 16, 16), {}
    reused = video[:, :1].movedim(2, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 2)
    start = encoder(reused, state)
    reused.fill_(7)
    for rest in (video[:, 1:], torch.zeros_like(video[:, 1:])):
        outputs = {name: torch.cat([start[name], x], dim=1) for name, x in encoder(rest, dict(state)).items()}
        assert_equals_diffusers(outputs, tiny(version), torch.cat([video[:, :1], rest], dim=1))


def test_later_frames_do_not_change_even_the_rounding_of_a_step():
    encoder, video = ours("2.1"), random_video(1, 13, 16, 16)
    before = encoder(video, {})["mu"]
    video[:, 5:] = 0
    assert torch.equal(encoder(video, {})["mu"][:, :2], before[:, :2])


@pytest.mark.parametrize(
    ("version", "missing", "added", "message"),
    [
        ("2.1", "down_blocks.5.time_conv.bias", {}, "no tensor `encoder.down_blocks.5.time_conv.bias`"),
        ("2.1", "down_blocks.1.", {}, "no tensor `encoder.down_blocks.1.norm1.gamma`"),
        ("2.2", "down_blocks.0.downsampler", {}, "no tensor `encoder.down_blocks.0.downsampler"),
        ("2.1", "encoder", {}, "no tensor `encoder.conv_in.weight`"),
        ("2.2", "nothing", {"encoder.norm_out.bias": torch.ones(24)}, "does not use: .*norm_out.bias"),
        ("2.1", "nothing", {"encoder.conv_in.weight": torch.ones(6, 4, 3, 3, 3)}, "conv_in.weight` has the shape"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(version, missing, added, message):
    tensors = {name: tensor for name, tensor in tiny(version).state_dict().items() if missing not in name}
    with pytest.raises(JobError, match=message):
        ours(version, tensors | added)


def test_frames_that_do_not_fill_steps_are_refused():
    encoder, state = ours("2.2"), {}
    with pytest.raises(ValueError, match=r"1 \+ a multiple of 4 frames here, and got 4"):
        encoder(random_video(1, 4, 16, 16), state)
    encoder(random_video(1, 1, 16, 16), state)
    with pytest.raises(ValueError, match=r"0 \+ a multiple of 4 frames here, and got 5"):
        encoder(random_video(1, 5, 16, 16), state)


@pytest.mark.parametrize(("winograd", "convolutions"), [(False, 1 + 2 + 7 * 3), (True, 1 + 2 * 6)])
def test_nine_frames_need_fewer_than_27_convolutions_of_a_frame(winograd, convolutions):
    encoder = ours("2.1")
    encoder.use_winograd(winograd)
    with FlopCounterMode(display=False) as counter:
        encoder(random_video(1, 9, 8, 8), {})
    one = 2 * (8 * 8) * (3 * 3) * (3 * 6)
    assert sum(counter.get_flop_counts()["WanEncoder.conv_in"].values()) == convolutions * one


class LiveBytes(TorchDispatchMode):
    def __init__(self, *older):
        super().__init__()
        self.sizes, self.peak = {x.untyped_storage().data_ptr(): 0 for x in older}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if storage.data_ptr() not in self.sizes:
                self.sizes[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, storage.data_ptr())
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


@pytest.mark.parametrize(("version", "winograd", "frames"), [("2.1", False, 4), ("2.1", True, 32), ("2.2", True, 32)])
def test_the_estimate_of_memory_is_a_close_upper_bound(version, winograd, frames):
    encoder, video, state = ours(version), random_video(2, 1 + frames, 32, 48), {}
    encoder.use_winograd(winograd)
    with LiveBytes(video, *encoder.parameters()) as live:
        encoder(video, state)
        encoder(video[:, 1:], dict(state))
    assert 0.5 < live.peak / encoder.peak_bytes(2, 1 + frames, 32 * 48) <= 1
    # Compiled code expects the same strides at each call, and a view would hold on to its whole chunk.
    assert all(past.is_contiguous() and past.untyped_storage().nbytes() == past.nbytes for past in state.values())
