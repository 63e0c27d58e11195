"""Finds the layer that loses a quantized model's accuracy, and mends it with one override.

The classifier reads raw measurements, some near 0.001 and some near 1,000. One int8 scale cannot serve both.
"""

import torch
from sklearn.datasets import load_breast_cancer
from torch import nn

import qpasses as qp


def train(features, labels):
    model = nn.Sequential()
    model.embed = nn.Linear(features.shape[1], 32)
    model.body = nn.Sequential(nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
    model.head = nn.Linear(32, 2)
    mean, deviation = features.mean(0), features.std(0)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model((features - mean) / deviation), labels).backward()
        optimizer.step()
    # For deployment, the standardization moves into the first layer.
    model.requires_grad_(False).eval()
    model.embed.weight /= deviation
    model.embed.bias -= model.embed.weight @ mean
    return model


def main():
    """Returns the share of right answers: in float, quantized, and with the override."""
    torch.manual_seed(0)
    features, labels = map(torch.tensor, load_breast_cancer(return_X_y=True))
    rows = torch.randperm(len(labels))
    features, labels = features[rows].float(), labels[rows]
    model = train(features[:360], labels[:360])
    calibration, test = features[:360].split(40), features[360:560].split(40)

    quantized = qp.quantize(model, calibration, "xnnpack")
    report = qp.compare(model, quantized, test)
    print(report)

    (worst,) = report.worst(1)
    mended = qp.quantize(model, calibration, "xnnpack", overrides={worst.name: "float"})
    print(f"\nWith {worst.name!r} in float: {qp.compare(model, mended, test).sqnr:.1f} dB")

    answers = (
        torch.cat([module(batch) for batch in test]).argmax(1) for module in (model, quantized, mended)
    )
    scores = [float((answer == labels[360:560]).float().mean()) for answer in answers]
    print("Right answers: {:.1%} in float, {:.1%} quantized, {:.1%} with the override".format(*scores))
    return scores


if __name__ == "__main__":
    main()
