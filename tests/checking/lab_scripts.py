"""Preprocessing as labs write it, with the libraries themselves. Each maps uint8 [T, H, W, 3] to a model's input."""

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from support.oracles import torchvision_functional

SIZE = (32, 32)


def floats(frames):
    return torch.from_numpy(np.array(frames)).permute(0, 3, 1, 2) / 255


def centred(pixels):
    return 2 * pixels - 1


def smooth(pixels, size=SIZE):
    return F.interpolate(pixels, size, mode="bilinear", antialias=True)


def plain(frames):
    return centred(smooth(floats(frames)))


def cover_and_crop(pixels, size=SIZE, whole=int):
    scale = max(size[0] / pixels.shape[2], size[1] / pixels.shape[3])
    covering = [whole(side * scale + 1e-9) for side in pixels.shape[2:]]
    return torchvision_functional().center_crop(smooth(pixels, covering), list(size))


def rounds_the_long_side(frames):
    return centred(cover_and_crop(floats(frames), whole=round))


def floors_the_margin(frames):
    pixels = smooth(floats(frames), (32, 43))
    return centred(pixels[..., 5:37])


def pillow_bilinear(frames):
    return centred(floats([Image.fromarray(frame).resize(SIZE, Image.BILINEAR) for frame in frames]))


def opencv_bytes(frames):
    return centred(floats([cv2.resize(frame, SIZE) for frame in frames]))


def opencv_area(frames):
    return centred(floats([cv2.resize(frame, SIZE, interpolation=cv2.INTER_AREA) for frame in frames]))


def interpolates(frames):
    return centred(F.interpolate(floats(frames), SIZE, mode="bilinear"))


def stretches_and_clamps(frames):
    return centred(F.interpolate(floats(frames), SIZE, mode="bicubic", align_corners=True).clamp(0, 1))


def crops_a_border_for_imagenet(frames):
    vision = torchvision_functional()
    pixels = vision.center_crop(vision.resize(floats(frames), 36, antialias=True), 32)
    return vision.normalize(pixels, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def crops_after_each_resize(frames):
    return centred(cover_and_crop(cover_and_crop(floats(frames), (40, 64))))


def halves_first(frames):
    def one(picture):
        while min(picture.size) >= 64:
            picture = picture.resize([side // 2 for side in picture.size], Image.BOX)
        scale = 32 / min(picture.size)
        array = np.array(picture.resize([round(side * scale) for side in picture.size], Image.BICUBIC))
        top, left = ((side - 32) // 2 for side in array.shape[:2])
        return array[top : top + 32, left : left + 32]

    return centred(floats([one(Image.fromarray(frame)) for frame in frames]))


def casts_to_bytes(frames):
    return centred((torchvision_functional().resize(floats(frames), SIZE) * 255).byte() / 255)


def casts_levels_to_bytes(frames):
    return centred(smooth(torch.from_numpy(np.array(frames)).permute(0, 3, 1, 2).float()).byte() / 255)


def is_larger(frames):
    return centred(smooth(floats(frames), (32, 48)))
