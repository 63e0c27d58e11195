"""Models whose norms are hard in integers, each with calibration and test batches."""

from functools import cache

import torch
from torch import nn


def conv_norm(inputs=8, channels=32, groups=8, spread=1, trained=False):
    """`spread` is the ratio of the loudest group to the quietest."""
    conv, norm = nn.Conv2d(inputs, channels, 3), nn.GroupNorm(groups, channels)
    gains = (spread ** -torch.linspace(0, 1, groups)).repeat_interleave(channels // groups)
    conv.weight.data *= gains[:, None, None, None]
    conv.bias.data *= gains
    return nn.Sequential(conv, with_affine(norm) if trained else norm).eval()


def with_affine(norm):
    """A weight and bias like those of a trained norm, in place of ones and zeros."""
    norm.weight.data.uniform_(0.5, 1.5)
    if getattr(norm, "bias", None) is not None:
        norm.bias.data.normal_(0, 0.2)
    return norm


def noise(count, *shape):
    return [torch.randn(shape) for _ in range(count)]


@cache
def wav2vec2_first_layer():
    from transformers import Wav2Vec2Model

    layer = Wav2Vec2Model.from_pretrained("facebook/wav2vec2-base-960h").feature_extractor.conv_layers[0]
    return nn.Sequential(layer.conv, layer.layer_norm).eval()


def voiced(count, length=4000, breath=0.1):
    """Clips like a sung vowel at 16 kHz: random harmonics that swell and fade, over white noise."""
    time, harmonic = torch.arange(length) / 16000, torch.arange(1, 25)[:, None]

    def wave(hertz):
        return torch.sin(2 * torch.pi * (hertz * time + torch.rand_like(hertz)))

    def clip():
        tone = (wave((90 + 160 * torch.rand(())) * harmonic) * torch.rand(24, 1) / harmonic).sum(0)
        tone *= 0.6 + 0.4 * wave(2 + 4 * torch.rand(1))
        audio = tone / tone.std() + breath * torch.randn(length)
        return ((audio - audio.mean()) / audio.std()).reshape(1, 1, length)

    return [clip() for _ in range(count)]


class LlamaRMSNorm(nn.Module):
    """An RMS norm as language models spell it."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        h = x.to(torch.float32)
        h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * h.to(x.dtype)
