"""How the zip files in this folder were made. Each is written once, by the release that its name begins with.

With that release installed, and the right to write to /data:
PYTHONPATH=tests:deployments python tests/data/write_samples.py COMMIT
"""

import contextlib
import json
import os
import shutil
import socket
import struct
import sys
import tempfile
import zipfile
from pathlib import Path

import av
import numpy as np
import safetensors.numpy

import latentmill
import services
from support import formats, samples
from support.checkpoints import EXACT
from support.data import draw, draw_many, write_folders, write_hdf5
from support.servers import Moto
from support.text import save_text_model
from support.vaes import VAES, save_vae

LAB = Path("/data/lab")  # a dataset records the paths of its job
MODEL = """\
import torch

from lab_layers import VALUE


class Model(torch.nn.Module):
    def forward(self, frames):
        return {}


def load(weights):
    return Model()
"""


def publish(dataset, path="source", **source):
    job = {"source": {"path": "source", **source}, "store": "out", "datasets": {"set": dataset}}
    Path("job.yaml").write_text(json.dumps(job | {"checks": {"max_removed": "100%"}}, indent=2))
    latentmill.run("job.yaml", overrides={"source.path": path} if path != "source" else None)


def own_model(result):
    Path("lab_model.py").write_text(MODEL.format(result))
    Path("lab_layers.py").write_text("VALUE = 1")
    return {"encoder": "python", "factory": "lab_model:load", "input": "uint8", "dtype": "float32"}


def vae(name):
    save_vae(LAB / "vae", name)
    tensors = safetensors.numpy.load_file(next(LAB.glob("vae/*.safetensors")))
    Path("vae_shapes.json").write_text(json.dumps({key: values.shape for key, values in tensors.items()}))
    samples.write_weights(LAB / "vae")
    return EXACT | {"encoder": "diffusers", "weights": "vae"}


def factory():
    write_folders(LAB / "source", draw_many(1, 1))
    publish(own_model("frames[:, 0, 0] * 0.0 + VALUE"))


def through_vae(name, *lengths):
    height, width = VAES[name][3]
    coarse = draw_many(*lengths, size=(height // 4, width // 4))  # so that the zip file stays small
    write_folders(LAB / "source", [own | {"frames": own["frames"].repeat(4, 1).repeat(4, 2)} for own in coarse])
    publish(vae(name))


def numbered_versions(*versions):
    """The `number` column says which episode it is, whatever its position."""
    (LAB / "source").mkdir()
    for numbers in versions:
        write_hdf5(LAB / "source/all.h5", [draw(6, n, size=(8, 8)) | {"number": np.full(6, n)} for n in numbers])
        publish(own_model("frames.sum((1, 2)).float()"), "source/all.h5")
    shutil.rmtree("source")


def publish_from_a_bucket(name):
    """There a file's stamp follows from its content, so a test can upload a source that counts as unchanged."""
    os.environ["AWS_ENDPOINT_URL"] = (server := Moto()).endpoint
    publish(own_model("frames.clone()"), server.upload(LAB / "source", f"s3://lab/{name}"))
    server.stop()


def mirrored():
    frames = np.random.default_rng(0).integers(0, 255, (2, 16, 32, 3), np.uint8)
    formats.write_video(LAB / "source/a.mp4", frames)
    data = bytearray((path := formats.write_video(LAB / "source/b.mp4", frames[::-1])).read_bytes())
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, 1 << 16, 0, 0, 0, -1 << 16)  # upside down
    path.write_bytes(data)
    publish_from_a_bucket("mirrored")


def depth():
    for name in ("a", "b"):
        formats.write_video(LAB / f"source/{name}/rgb.mp4", formats.numbered(range(3), (16, 96)))
        with av.open(f"source/{name}/depth.mkv", "w") as file:
            stream = file.add_stream("ffv1", 10, height=16, width=24, pix_fmt="gray16le")
            for values in np.linspace(300, 5000, 3 * 16 * 24).reshape(3, 16, 24).astype(np.uint16):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(values, format="gray16le")))
            file.mux(stream.encode())
    publish_from_a_bucket("depth")


def capitals():
    for index in range(2):
        formats.write_video(LAB / f"source/ep_{index}.mp4", formats.numbered(range(index, index + 3), (16, 96)))
        Path(f"source/ep_{index}.csv").write_text("action,REWARD\n0.5,1.5\n1.5,2.5\n2.5,3.5\n")
    publish_from_a_bucket("capitals")


def clips_and_text():
    (LAB / "source").mkdir()
    for index, episode in enumerate(draw_many(18, 13, 9, size=(4, 6))):
        episode["frames"] = episode["frames"].repeat(5, 1).repeat(5, 2)
        facts = {"task": ["lift the cup", "pour", "lift the cup"][index], "success": index != 1, "scene": f"é{index}"}
        np.savez_compressed(f"source/ep_{index}.npz", **episode, **facts)
    save_text_model(LAB / "text", "t5")
    keys = {"resize": [16, 24], "clip": {"frames": 9, "hop": 4, "last": "drop"}, "condition": "first_frame"}
    publish(vae("wan 2.1") | keys | {"text": {"weights": "text", "max_length": 16}})
    np.savez_compressed("read.npz", **samples.values_in(latentmill.open("out/set"), latentmill.Windows))


SAMPLES = {
    "219f009": {
        "factory": factory,
        "ltx": lambda: through_vae("ltx", 2),
        "flux2": lambda: through_vae("flux2", 2),
        "cogvideox": lambda: through_vae("cogvideox", 2),
        "qwen-image": lambda: through_vae("qwen-image", 9),
    },
    "ce613e0": {
        "clips_and_text": clips_and_text,
        "half_removed": lambda: numbered_versions(range(12), range(6)),
        "copies": lambda: numbered_versions([*range(8)] * 2),
        "mirrored": mirrored,
        "depth": depth,
        "capitals": capitals,
    },
}


def write_missing(release):
    for name, write in SAMPLES[release].items():
        if (target := samples.DATA / f"{release}_{name}.zip").exists():
            continue
        LAB.mkdir(parents=True)
        try:
            with contextlib.chdir(LAB):
                write()
            with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
                for path in sorted(LAB.rglob("*")):
                    if path.is_file() and not (path.match("vae/*.safetensors") or path.match("__pycache__/*")):
                        archive.write(path, path.relative_to(LAB))
        finally:
            shutil.rmtree(LAB)


if __name__ == "__main__":
    socket.gethostname = lambda: "lab"  # a receipt names its worker
    with tempfile.TemporaryDirectory() as home:
        services.isolate(Path(home))
        write_missing(sys.argv[1])
