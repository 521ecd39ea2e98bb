"""nearops's stand-in for pointnet2_ops."""

from . import pointnet2_modules, pointnet2_utils

__version__ = "3.0.0"
__all__ = ["pointnet2_modules", "pointnet2_utils"]
