"""Uploading a saved folder to the Hugging Face hub."""

import glob
from dataclasses import dataclass
from pathlib import Path

from thinbit.errors import ThinbitError, explained
from thinbit.io.folder import MANIFEST, SHARD_INDEX, UNUSED, read_manifest
from thinbit.io.hub.embedding import MODULES
from thinbit.io.hub.huggingface import CONFIG, GENERATION_CONFIG, TOKENIZER_FILES
from thinbit.io.staging import matches

STALE = [
    *("model*.safetensors", SHARD_INDEX, UNUSED, "model.gguf", CONFIG, GENERATION_CONFIG, MODULES),
    *(*TOKENIZER_FILES, "*processor_config.json"),
]
"""An earlier upload's files that a loader would open instead of the new weights, or with them."""
DATA_AND_LOGS = ("*.jsonl", "*.jsonl.*", "*.csv", "*.tsv", "*.parquet", "*.arrow", "*.log", "wandb/*", "*.tfevents.*")
"""A folder that a model was trained in may hold these, and they may be private."""


def check_upload(repository: str, *, private: bool = False) -> None:
    """Before the long work: refuses a wrong name, a user who is not logged in, and a repository of another model."""
    from huggingface_hub import HfApi
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    with explained(f"`push_to_hub`: '{repository}' is not a repository's name", "Give USER/NAME.", ValueError):
        validate_repo_id(repository)
    api = HfApi()
    with explained("`push_to_hub`: the hub does not know you", "Log in with hf auth login.", Exception):
        user = api.whoami()["name"]
        name = repository if "/" in repository else f"{user}/{repository}"
        exists = api.repo_exists(name)
        files = api.list_repo_files(name) if exists else []
        exposed = private and exists and not api.repo_info(name).private
    if exposed:
        raise ThinbitError(f"`private`: {name} exists and is public. Make it private on the hub, or choose a new name.")
    if MANIFEST not in files and (others := sorted(set(files) - {".gitattributes", "README.md"})):
        raise ThinbitError(
            f"`push_to_hub`: {name} holds '{others[0]}', which is not part of a thinbit checkpoint. Choose a new name."
        )


@dataclass(frozen=True)
class Upload:
    url: str
    files: list[str]
    held_back: list[str]


def upload(folder: Path, repository: str, *, private: bool) -> Upload:
    from huggingface_hub import HfApi

    api, manifest = HfApi(), read_manifest(folder)
    assert manifest is not None
    held_back = [name for name in manifest["files"] if matches(name, DATA_AND_LOGS)]
    files = [name for name in (MANIFEST, *manifest["files"]) if name not in held_back and (folder / name).is_file()]
    advice = f"The model is in {folder}. Send it with hf upload."
    with explained(f"`push_to_hub`: the upload to {repository} failed", advice, Exception):
        created = api.create_repo(repository, private=private or None, exist_ok=True)
        api.upload_folder(
            repo_id=created.repo_id,
            folder_path=folder,
            commit_message="Upload with thinbit",
            allow_patterns=[*map(glob.escape, files)],
            delete_patterns=STALE,
        )
    return Upload(str(created), files, held_back)
