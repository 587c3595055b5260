"""Fill the kernels' cache once, or each process of a parallel test run would compile its own at the same time."""

import sys

import torch

from engine.config import ModelConfig, Rope
from engine.cores import CoreShare
from engine.engine import Engine
from engine.settings import EngineSettings
from engine.weights import DummyWeights

if __name__ == "__main__":
    config = ModelConfig(64, 32, 32, 1, 2, 2, 16, 64, Rope("default", 1e4))
    Engine(config, DummyWeights(torch.device("cpu")), EngineSettings(dtype=sys.argv[1], device="cpu"), CoreShare(1))
