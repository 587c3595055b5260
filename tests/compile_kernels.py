"""Fill the kernels' cache once, or each process of a parallel test run would compile its own at the same time."""

import sys

import torch

from engine.config import ModelConfig, Rope
from engine.cores import CoreShare
from engine.engine import Engine
from engine.settings import EngineSettings
from engine.weights import DummyWeights


def compile_kernels(dtype):
    config = ModelConfig(64, 32, 32, 1, 2, 2, 16, 64, Rope("default", 1e4))
    Engine(config, DummyWeights(torch.device("cpu")), EngineSettings(dtype=dtype, device="cpu"), CoreShare(1))


if __name__ == "__main__":
    compile_kernels(sys.argv[1])
