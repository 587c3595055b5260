"""Finding the files that a worker's flags name. What cannot run is refused before any weights."""

from pathlib import Path
from typing import NamedTuple

from baton.engine.loading.config import ModelConfig, read_config
from baton.engine.loading.hub import find_model
from baton.engine.settings import EngineSettings
from baton.worker.settings import WorkerSettings


class ModelFiles(NamedTuple):
    folder: Path
    config: ModelConfig


def find_without_weights(worker: WorkerSettings, engine: EngineSettings) -> ModelFiles:
    folder = find_model(worker.model, with_weights=False, revision=worker.revision)
    config = read_config(folder / "config.json", engine.quantization)
    return ModelFiles(folder, config.with_random_weights() if worker.is_dummy else config)


def find_files(worker: WorkerSettings, engine: EngineSettings) -> ModelFiles:
    """Return the model's folder and config, with whatever weights the worker will read."""
    files = find_without_weights(worker, engine)
    if worker.is_dummy:
        return files
    folder = find_model(worker.model, revision=worker.revision)
    return ModelFiles(folder, read_config(folder / "config.json", engine.quantization))
