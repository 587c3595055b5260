"""Finding a model's files: in a folder, in the Hugging Face cache, or on the hub."""

import errno
import gc
import os
from pathlib import Path

from baton.engine.loading.config.quantization import SIDE_FILES
from baton.engine.loading.weight_files import INDEX, weight_files
from baton.engine.models import read_config
from baton.protocol.errors import StartupError

_SETTINGS_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    *SIDE_FILES,
]
_RARE_FILES = ["added_tokens.json", "chat_template.json"]
"""These nearly always repeat other files, so a cache that lacks them still starts offline."""
_TOKENIZER_FILES = ["tokenizer.json"]
_WEIGHT_FILES = ["model*.safetensors", INDEX]


def find_model(model: str, with_weights: bool = True, revision: str | None = None) -> Path:
    """Return the folder of a complete model that Baton can run.

    What is already on this machine is used without the network. A folder has no revisions,
    so as in vLLM, `revision` is then ignored.
    """
    if folder := _as_folder(model):
        return _checked(folder, with_weights)
    patterns = _SETTINGS_FILES + _TOKENIZER_FILES + (_WEIGHT_FILES if with_weights else [])
    try:
        return _checked(_fetch(model, revision, patterns, cached=True), with_weights)
    except StartupError:
        pass  # The model is not in the cache, or only partly.
    # The tokenizer follows the optional files, so that a cache which has it has them too.
    commit = _fetch(model, revision, _SETTINGS_FILES + _RARE_FILES, quiet=True).name
    # The weights come last, so that an unsupported model is refused before a long download.
    folder = _checked(_fetch(model, commit, _TOKENIZER_FILES, quiet=True), False)
    return _checked(_fetch(model, commit, _WEIGHT_FILES), True) if with_weights else folder


def find_config(model: str, revision: str | None = None) -> Path:
    """Return a model's config.json, and fetch only the small files beside it."""
    if folder := _as_folder(model):
        return _config_in(folder)
    try:
        return _config_in(_fetch(model, revision, _SETTINGS_FILES, cached=True))
    except StartupError:
        return _config_in(_fetch(model, revision, _SETTINGS_FILES, quiet=True))


def _as_folder(model: str) -> Path | None:
    """Return None for what may be a name on the hub."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise StartupError(
            f"{model} is not a folder; give a model's folder, or a Hugging Face name such as ORG/NAME"
        )
    return None


def _config_in(folder: Path) -> Path:
    if not (folder / "config.json").exists():
        raise StartupError(f"{folder} has no config.json; give a model in Hugging Face's format")
    return folder / "config.json"


def _checked(folder: Path, with_weights: bool) -> Path:
    read_config(_config_in(folder))
    if not (folder / "tokenizer.json").exists():
        raise StartupError(
            f"{folder} has no tokenizer.json; save the model's tokenizer there with transformers"
        )
    if with_weights:
        weight_files(folder)
    return folder


def _fetch(
    name: str, revision: str | None, patterns: list[str], cached: bool = False, quiet: bool = False
) -> Path:
    # The imports are here so that a start from a folder does not pay for them.
    from huggingface_hub import (
        constants,
        errors,
        hf_hub_download,
        list_repo_files,
        snapshot_download,
    )
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    if quiet or cached:
        disable_progress_bars()
    else:
        enable_progress_bars()
    try:
        # Use the commit that the files come from, since a mirror's description of the model may
        # name one that it cannot list.
        config = hf_hub_download(name, "config.json", revision=revision, local_files_only=cached)
        commit = Path(config).parent.name
        if not cached:
            # If the hub will not list the files, snapshot_download passes off what it has as all.
            list_repo_files(name, revision=commit)
        folder = snapshot_download(
            name, revision=commit, allow_patterns=patterns, local_files_only=cached
        )
        return Path(folder)
    except errors.GatedRepoError as error:
        raise StartupError(
            f"{name} is gated ({_reason(error)}); accept its terms on Hugging Face and set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise StartupError(
            f"{name} has no revision {revision}; give --revision a branch, a tag or a commit"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartupError(
            f"{name} is neither a folder nor a model on Hugging Face; check the name, or set HF_TOKEN if it is private"
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise StartupError(
            f"{name} has no config.json; give a model in Hugging Face's format"
        ) from None
    except Exception as error:  # The hub's client raises whatever its HTTP library does.
        if getattr(error, "errno", None) in (errno.EACCES, errno.EROFS):
            raise StartupError(
                f"cannot download {name}: user {os.getuid()} may not write to {constants.HF_HUB_CACHE}; "
                "give that user the folder, or point HF_HOME elsewhere. In Kubernetes, fsGroup does not "
                "reach most ReadWriteMany volumes: chown the volume once, or set podSecurityContext to its owner"
            ) from None
        cure = "check the name, HF_TOKEN, the network and the disk, or give a folder"
        raise StartupError(f"cannot download {name} ({_reason(error)}); {cure}") from None
    finally:
        # The hub leaves its progress bars open, and they would be drawn again in the log.
        gc.collect()


def _reason(error: BaseException) -> str:
    """Return the hub's own words or else the first cause. Its client blames the connection."""
    said = getattr(error, "server_message", None)
    if not said and error.__cause__:
        return _reason(error.__cause__)
    return (said or str(error).strip() or type(error).__name__).splitlines()[0]
