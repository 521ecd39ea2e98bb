"""nearops's stand-in for NATTEN, with the interfaces of its releases 0.14.6 to 0.21.7 at once."""

from . import context as context
from . import functional as functional
from . import modules as modules
from . import types as types
from . import utils as utils
from .context import *  # noqa: F403
from .functional import attention as attention
from .functional import merge_attentions as merge_attentions
from .functional import na1d as na1d
from .functional import na2d as na2d
from .functional import na3d as na3d
from .modules import NeighborhoodAttention1D as NeighborhoodAttention1D
from .modules import NeighborhoodAttention2D as NeighborhoodAttention2D
from .modules import NeighborhoodAttention3D as NeighborhoodAttention3D

__version__ = "0.21.7"  # with no local part, since programs parse it as three integers
