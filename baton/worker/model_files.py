"""Finding the files that a worker's flags name. What cannot run is refused before any weights."""

from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from baton.engine.hub import find_model
from baton.engine.loading.config import ModelConfig
from baton.engine.models import read_config
from baton.engine.settings import EngineSettings
from baton.protocol.errors import StartupError
from baton.worker.settings import WorkerSettings
from baton.worker.tokenizer import read_tokenizer


class ModelFiles(NamedTuple):
    folder: Path
    config: ModelConfig


class WorkerFiles(NamedTuple):
    model: ModelFiles
    draft: ModelFiles | None


def find_without_weights(worker: WorkerSettings, engine: EngineSettings) -> WorkerFiles:
    files = _find(worker, engine, with_weights=False)
    if files.draft:
        _compare_vocabularies(worker, files.model.folder, files.draft.folder)
    return files


def find_files(worker: WorkerSettings, engine: EngineSettings) -> WorkerFiles:
    """Return the folders and configs, with whatever weights the worker will read."""
    files = find_without_weights(worker, engine)
    return files if worker.is_dummy else _find(worker, engine, with_weights=True)


def _find(worker: WorkerSettings, engine: EngineSettings, with_weights: bool) -> WorkerFiles:
    def find(name: str, revision: str | None, quantization: str | None) -> ModelFiles:
        folder = find_model(name, with_weights, revision)
        config = read_config(folder / "config.json", quantization)
        return ModelFiles(folder, config.with_random_weights() if worker.is_dummy else config)

    model = find(worker.model, worker.revision, engine.quantization)
    draft = find(worker.speculative_model, None, None) if worker.speculative_model else None
    return WorkerFiles(model, draft)


def _compare_vocabularies(worker: WorkerSettings, model: Path, draft: Path) -> None:
    """Raise if an id means different tokens. One model may have more special tokens at the end."""
    own, other = (Tokenizer.from_buffer(read_tokenizer(each)[0]) for each in (model, draft))
    plain = max(each.get_vocab_size(with_added_tokens=False) for each in (own, other))
    for token_id in range(max(plain, min(own.get_vocab_size(), other.get_vocab_size()))):
        tokens = own.id_to_token(token_id), other.id_to_token(token_id)
        if tokens[0] != tokens[1]:
            raise StartupError(
                f"--speculative-model {worker.speculative_model} has another vocabulary than {worker.model}: token "
                f"{token_id} is {tokens[1]!r} and not {tokens[0]!r}; choose a smaller model of the same family"
            )
