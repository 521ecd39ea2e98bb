"""Train a small LR-Net, with no spatial convolution, on scikit-learn's handwritten digits."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

from nearops.local_relation import LocalRelation, build_info


def block(channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    """Make a local relation layer with its normalisation."""
    layer = LocalRelation(channels, 3, stride, channels_per_group=4, out_channels=out_channels)
    return nn.Sequential(layer, nn.BatchNorm2d(out_channels), nn.ReLU())


def main() -> None:
    """Train on four fifths of the images, and test on the rest."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    epochs = parser.parse_args().epochs

    device = "cuda" if torch.cuda.is_available() and build_info().cuda else "cpu"
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32, device=device)[:, None] / 8 - 1
    labels = torch.tensor(digits.target, device=device)
    test, train = torch.randperm(len(images)).tensor_split([len(images) // 5])

    layers = [nn.Conv2d(1, 32, 1), block(32, 32), block(32, 64, 2), block(64, 64), block(64, 64, 2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 10)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, epochs * len(train.split(64)))
    for epoch in range(epochs):
        for batch in train[torch.randperm(len(train))].split(64):
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1}: last loss {loss.item():.3f}")

    with torch.no_grad():
        correct = model.eval()(images[test]).argmax(1) == labels[test]
    print(f"held-out accuracy: {correct.float().mean():.1%} of {len(test)} images, on {device}")


if __name__ == "__main__":
    main()
