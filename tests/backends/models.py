"""Small models on which the stock passes are right."""

import torch
import torch.nn.functional as F
from torch import nn


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.body = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.stem(x)), 2, 2)
        x = torch.cat([x + self.body(x), torch.sigmoid(x)], 1)
        return self.head(F.adaptive_avg_pool2d(x, 1).flatten(1))


class TransformerBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(16), nn.LayerNorm(16)
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, x):
        q, k, v = (t.view(1, 6, 2, 8).transpose(1, 2) for t in self.qkv(self.norm1(x)).chunk(3, -1))
        attended = torch.softmax(q @ k.transpose(-1, -2) * 0.35, -1) @ v
        x = x + self.out(attended.transpose(1, 2).reshape(1, 6, 16))
        return x + self.mlp(self.norm2(x))


def build(name):
    torch.manual_seed(0)
    if name == "convnet":
        return ConvNet().eval(), (torch.randn(1, 3, 8, 8),)
    return TransformerBlock().eval(), (torch.randn(1, 6, 16),)
