"""Denoise a photograph by local attention, on the GPU where there is one.

This is non-local means. A pixel's query and key are the patch around it, and its value is its colour.
Since -|q - k|^2 / 2 = q.k - |k|^2 / 2 + a constant per query, one more channel makes the dot product a
distance.
"""

import argparse
import time
from collections.abc import Callable

import torch
from skimage import data, io
from torch import Tensor
from torch.nn import functional as F

from nearops.local_attention import build_info, local_attention, reference, trace_kernels

NOISE, PATCH, WINDOW = 0.1, 3, 11


def denoise(image: Tensor, attention: Callable[..., object]) -> Tensor:
    """Average each pixel of a (3, H, W) image with the nearby pixels whose patches look like its own."""
    smooth = F.avg_pool2d(image[None] - 0.5, 3, stride=1, padding=1)
    patches = F.unfold(smooth, PATCH, padding=PATCH // 2).view(-1, *image.shape[1:])
    query = torch.cat([patches, torch.ones_like(patches[:1])])
    key = torch.cat([patches, -patches.square().sum(0, keepdim=True) / 2])
    maps = [x.permute(1, 2, 0)[None, :, :, None] for x in (query, key, image)]  # (B, H, W, heads, D)
    out = attention(*maps, WINDOW, scale=1 / (4 * NOISE**2))
    assert isinstance(out, Tensor)
    return out[0, :, :, 0].permute(2, 0, 1)


def milliseconds(image: Tensor, attention: Callable[..., object]) -> float:
    """Time the best of three runs."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        denoise(image, attention)[0, 0, 0].item()  # waits for the device
        times.append(time.perf_counter() - start)
    return min(times) * 1e3


def psnr(image: Tensor, clean: Tensor) -> float:
    """Give the peak signal-to-noise ratio, in decibels."""
    return -10 * F.mse_loss(image, clean).log10().item()


def main() -> None:
    """Run the tour."""
    parser = argparse.ArgumentParser(description="Denoise a photograph by local attention.")
    parser.add_argument("--out", default="tour.png", help="where to save the noisy and the denoised picture")
    out = parser.parse_args().out

    device = "cuda" if torch.cuda.is_available() and build_info().cuda else "cpu"
    torch.manual_seed(0)
    clean = torch.from_numpy(data.astronaut()).permute(2, 0, 1).contiguous().to(device) / 255
    noisy = clean + NOISE * torch.randn_like(clean)
    with trace_kernels() as kernels:
        result = denoise(noisy, local_attention)

    print("device:", torch.cuda.get_device_name() if device == "cuda" else "CPU")
    print("kernel:", *(name for name in kernels if name.startswith("attention")))
    print(f"PSNR:   {psnr(noisy, clean):.1f} dB before, {psnr(result, clean):.1f} dB after")
    ours, plain = milliseconds(noisy, local_attention), milliseconds(noisy, reference.local_attention)
    print(f"time:   {ours:.2f} ms, against {plain:.2f} ms in plain PyTorch ({plain / ours:.0f}x)")
    io.imsave(out, (torch.cat([noisy, result], 2).clamp(0, 1) * 255).byte().permute(1, 2, 0).cpu().numpy())
    print("saved: ", out)


if __name__ == "__main__":
    main()
