"""Train a small Point Transformer V2 to segment made-up rooms."""

import argparse
import itertools

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn
from tqdm import trange

from nearops import points

CLASSES = ("floor", "wall", "table", "cupboard", "ball")
FLOOR, WALL, TABLE, CUPBOARD, BALL = range(len(CLASSES))
DENSITY = 50  # points to a square metre


def rectangle(corner: Tensor, size: list[float]) -> Tensor:
    """Scatter points over a rectangle, of whose three sizes one is 0."""
    area = torch.tensor(sorted(size)[1:]).prod()
    return corner + torch.rand(int(DENSITY * area), 3) * torch.tensor(size)


def make_room() -> tuple[Tensor, Tensor]:
    """Give the points and classes of a floor, two walls and four pieces of furniture."""
    origin, up = torch.zeros(3), torch.tensor([0.0, 0, 1])
    parts = [(rectangle(origin, [4, 4, 0]), FLOOR)]
    parts += [(rectangle(origin, size), WALL) for size in ([4, 0, 2.0], [0, 4, 2.0])]
    for x, y in itertools.product((0.4, 2.3), repeat=2):
        corner = torch.tensor([x, y, 0]) + torch.rand(3) * torch.tensor([0.4, 0.4, 0])
        width, depth, height = (0.7 + 0.5 * torch.rand(3)).tolist()
        kind = int(torch.randint(TABLE, BALL + 1, ()))
        if kind == BALL:
            radius = width / 2
            sphere = nn.functional.normalize(torch.randn(int(DENSITY * 4 * torch.pi * radius**2), 3))
            parts.append((corner + radius * (1 + sphere), kind))
            continue
        parts.append((rectangle(corner + height * up, [width, depth, 0]), kind))
        if kind == CUPBOARD:
            parts.append((rectangle(corner + torch.tensor([width, 0, 0]), [0, depth, height]), kind))
            parts.append((rectangle(corner + torch.tensor([0, depth, 0]), [width, 0, height]), kind))
    xyz = torch.cat([cloud for cloud, _ in parts])
    labels = torch.cat([torch.full((len(cloud),), kind) for cloud, kind in parts])
    return xyz + 0.005 * torch.randn_like(xyz), labels


def make_batch(rooms: int, device: str) -> list[Tensor]:
    """Give the points, the classes and each room's end."""
    clouds, labels = zip(*(make_room() for _ in range(rooms)), strict=True)
    offset = torch.tensor([len(cloud) for cloud in clouds]).cumsum(0)
    return [x.to(device) for x in (torch.cat(clouds), torch.cat(labels), offset)]


def dense(inputs: int, outputs: int) -> nn.Module:
    """Make a linear layer with its normalisation."""
    return nn.Sequential(nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU())


class Level(nn.Module):
    """Attention among neighbours; then, for each of `sizes`, a coarser level on cells of that size."""

    def __init__(self, width: int, sizes: list[float]) -> None:
        super().__init__()
        self.attention, self.mix = points.GroupedVectorAttention(width, width // 8), dense(width, width)
        self.sizes = sizes
        if sizes:
            self.down, self.up = dense(width, 2 * width), dense(2 * width, width)
            self.coarser = Level(2 * width, sizes[1:])

    def forward(self, xyz: Tensor, x: Tensor, offset: Tensor) -> Tensor:
        """Give new features for the same points."""
        x = x + self.mix(self.attention(x, xyz, points.knn(xyz, xyz, 12, offset, offset)[0]))
        if not self.sizes:
            return x
        cell, ends = points.voxelize(xyz, self.sizes[0], offset)
        centres, pooled = points.pool(xyz, cell, ends[-1], "mean"), points.pool(self.down(x), cell, ends[-1])
        return x + self.up(self.coarser(centres, pooled, ends))[cell]


def main() -> None:
    """Train on new rooms at every step, and test on more."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--out", default="segment_rooms.png", help="where to save the picture")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() and points.build_info().cuda else "cpu"
    torch.manual_seed(0)
    stem, body, head = dense(1, 16), Level(16, [0.3, 0.7]), nn.Linear(16, len(CLASSES))
    model = nn.ModuleList([stem, body, head]).to(device)

    def predict(xyz: Tensor, offset: Tensor) -> Tensor:
        return head(body(xyz, stem(xyz[:, 2:]), offset))  # the height is the only feature

    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, options.steps)
    for _ in (bar := trange(options.steps)):
        xyz, labels, offset = make_batch(2, device)
        loss = nn.functional.cross_entropy(predict(xyz, offset), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

    model.eval()
    xyz, labels, offset = make_batch(10, device)
    with torch.no_grad():
        guess = predict(xyz, offset).argmax(1)
    print(
        f"accuracy: {(guess == labels).float().mean():.1%} of {len(xyz)} points in 10 new rooms, on {device}"
    )
    figure, axes = plt.subplots(1, 2, figsize=(12, 6), subplot_kw={"projection": "3d"})
    for axis, classes, title in zip(axes, (labels, guess), ("truth", "prediction"), strict=True):
        for kind, name in enumerate(CLASSES):
            axis.scatter(*xyz[: offset[0]][classes[: offset[0]] == kind].cpu().T, s=5, label=name)
        axis.set(title=title, aspect="equal")
        axis.view_init(30, 40)
    axes[0].legend()
    figure.savefig(options.out, bbox_inches="tight")
    print("saved:", options.out)


if __name__ == "__main__":
    main()
