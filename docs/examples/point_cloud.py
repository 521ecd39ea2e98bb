"""Sample a point cloud, smooth a noisy signal on it by attention within a radius, and interpolate back."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import Tensor

from nearops import points


def make_room(count: int = 60_000) -> Tensor:
    """Scatter points over the floor and two walls of a room, and over a few boxes in it."""
    unit = torch.rand(count, 3)
    face = torch.nn.functional.one_hot(torch.randint(3, (count,)), 3).bool()
    corners = torch.tensor([[0, 0, 0], [1, 1, 0], [3, 2.5, 0], [0.5, 3, 0]])
    sizes = torch.tensor([[5, 5, 2.5], [1.5, 1, 0.7], [1, 1.5, 1], [0.6, 1, 1.8]])
    box = (torch.randint(9, (count,)) - 5).clamp(min=0)
    return corners[box] + sizes[box] * torch.where(face, (box > 0).float()[:, None], unit)


def load(path: Path) -> Tensor:
    """Read the first three columns of an array, leaving out the points that are not finite."""
    if path.suffix != ".npy" or not path.is_file():
        raise SystemExit(
            f"{path}: expected a .npy file of shape (N, 3); convert other formats with numpy.save"
        )
    array = np.load(path)
    if array.ndim != 2 or array.shape[1] < 3:
        raise SystemExit(f"{path}: expected an array of shape (N, 3), got {array.shape}")
    xyz = torch.from_numpy(array[:, :3].astype(np.float64))
    xyz = xyz[xyz.isfinite().all(1)]
    if len(xyz) < 16:
        raise SystemExit(f"{path}: expected at least 16 finite points, got {len(xyz)}")
    return (xyz - xyz.median(0).values).float()


def main() -> None:
    """Run the example."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cloud", nargs="?", type=Path, help="an (N, 3) .npy file; the default is a made-up room"
    )
    parser.add_argument("--out", default="point_cloud.png", help="where to save the plot")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() and points.build_info().cuda else "cpu"
    torch.manual_seed(0)
    xyz = (load(options.cloud) if options.cloud else make_room()).to(device)
    clean = ((xyz[:, 2:] - xyz[:, 2].median()) / xyz[:, 2].std().clamp(min=1e-9)).clamp(-3, 3)
    noisy = clean + torch.randn_like(clean) / 2

    offset, new_offset = (torch.tensor([count], device=device) for count in (len(xyz), len(xyz) // 4))
    index = points.farthest_point_sample(xyz, offset, new_offset)
    sparse = xyz[index]
    spacing = points.knn(sparse, sparse, 2)[1][:, 1].median().clamp(min=1e-9).item()
    edges = points.Edges.from_radius(sparse, sparse, 3.5 * spacing)

    gaps = (sparse[edges.query_index] - sparse[edges.key_index]) / (3 * spacing)
    signal = noisy[index, None]  # one head of one channel, so that like attends to like
    smooth = points.edge_attention(
        signal, signal, signal, edges, scale=0.1, bias=-gaps.square().sum(1, keepdim=True)
    )
    result = points.interpolation(sparse, xyz, smooth[:, 0], new_offset, offset)

    print(f"{len(xyz)} points, {len(sparse)} samples, {len(edges)} edges, on {device}")
    print(f"mean error: {(noisy - clean).abs().mean():.3f} before, {(result - clean).abs().mean():.3f} after")
    figure, axes = plt.subplots(1, 2, figsize=(12, 6), subplot_kw={"projection": "3d"})
    for axis, values, title in zip(axes, (noisy, result), ("noisy height", "after attention"), strict=True):
        axis.scatter(*xyz.cpu().T, c=values[:, 0].cpu(), s=0.3, vmin=-2, vmax=2)
        axis.set_title(title)
        axis.view_init(25, 40)
    figure.savefig(options.out, bbox_inches="tight")
    print("saved:", options.out)


if __name__ == "__main__":
    main()
