"""Networks to quantize, and real data for the pretrained ones."""

from importlib.resources import files

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += self.downsample(x)
        return self.relu(y)


def resnet18():
    """With the weights of timm/resnet18.a1_in1k."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = nn.Sequential()
    model.conv1, model.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    model.relu, model.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    for index, width in enumerate((64, 128, 256, 512), 1):
        model.add_module(
            f"layer{index}", nn.Sequential(Block(max(64, width // 2), width), Block(width, width))
        )
    model.pool, model.flatten, model.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.eval()


def photos(count, seed, size=224):
    """Random crops of scikit-image's sample photographs, normalised as for ImageNet."""
    from skimage.io import imread

    names = "astronaut.png chelsea.png coffee.png rocket.jpg motorcycle_left.png camera.png coins.png ihc.png"
    images = [torch.from_numpy(imread(files("skimage") / "data" / name)) for name in names.split()]
    generator, crops = torch.Generator().manual_seed(seed), []
    for index in range(count):
        image = (
            torch.atleast_3d(images[index % len(images)])[..., :3].expand(-1, -1, 3).permute(2, 0, 1) / 255
        )
        zoom, down, across = torch.rand(3, generator=generator).tolist()
        side = int(min(image.shape[1:]) * (0.5 + zoom / 2))
        top, left = int(down * (image.shape[1] - side)), int(across * (image.shape[2] - side))
        crop = image[None, :, top : top + side, left : left + side]
        crop = F.interpolate(crop, size, mode="bilinear", antialias=True)
        mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        crops.append(((crop - mean) / deviation).contiguous())
    return crops


class First(nn.Module):
    """A Hugging Face model's first output."""

    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options
        self.eval()

    def forward(self, *inputs):
        return self.model(*inputs, **self.options)[0]


def resnet50():
    from transformers import AutoModelForImageClassification

    return First(AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"))


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(True))
        self.blocks = nn.ModuleList([nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)])
        self.head = nn.Linear(64, 10)
        self.stem[1].running_mean.normal_(0, 0.2)
        self.stem[1].running_var.uniform_(0.3, 1)

    def forward(self, x):
        x = self.stem(x)
        y = self.blocks[0](x)
        y += x
        y = torch.cat([F.relu(y), self.blocks[1](x) * 0.5], 1)
        return self.head(F.max_pool2d(y, 4).flatten(1))


def noise(count, *shape):
    return [torch.randn(shape) for _ in range(count)]
