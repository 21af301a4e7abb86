"""Loads the teacher models, once in each process."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from recipe.fcn import Fcn
from recipe.musicnn import Musicnn
from recipe.yamnet import Yamnet


class TeacherPaths(NamedTuple):
    """The location of each teacher's weights and labels."""

    musicnn_directory: Path
    yamnet_directory: Path
    fcn_file: Path


class Teachers(NamedTuple):
    """The published networks that the encoder and the tagger learn from."""

    musicnn: Musicnn
    yamnet: Yamnet
    fcn: Fcn


@cache
def load_teachers(paths: TeacherPaths) -> Teachers:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    return Teachers(Musicnn(paths.musicnn_directory), Yamnet(paths.yamnet_directory), Fcn(paths.fcn_file))
