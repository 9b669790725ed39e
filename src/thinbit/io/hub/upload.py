"""Uploading a saved folder to the Hugging Face hub."""

import glob
from pathlib import Path

from thinbit.errors import ThinbitError, explained
from thinbit.io.folder import MANIFEST, read_manifest

STALE = ["model*.safetensors", "model.safetensors.index.json", "unused.safetensors", "model.gguf"]
"""An earlier upload's weights, which a loader might open instead of the new ones."""


def check_upload(repository: str) -> None:
    """Before the long work: refuses a wrong name, a user who is not logged in, and a repository of another model."""
    from huggingface_hub import HfApi
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    with explained(f"`push_to_hub`: '{repository}' is not a repository's name", "Give USER/NAME.", ValueError):
        validate_repo_id(repository)
    api = HfApi()
    with explained("`push_to_hub`: the hub does not know you", "Log in with hf auth login.", Exception):
        user = api.whoami()["name"]
        name = repository if "/" in repository else f"{user}/{repository}"
        files = api.list_repo_files(name) if api.repo_exists(name) else []
    if MANIFEST not in files and (others := sorted(set(files) - {".gitattributes", "README.md"})):
        raise ThinbitError(
            f"`push_to_hub`: {name} holds '{others[0]}', which is not part of a thinbit checkpoint. Choose a new name."
        )


def upload(folder: Path, repository: str, *, private: bool) -> str:
    """Returns the repository's address. `private` applies to a repository that is new."""
    from huggingface_hub import HfApi

    api, manifest = HfApi(), read_manifest(folder)
    assert manifest is not None
    advice = f"The model is in {folder}. Send it with hf upload."
    with explained(f"`push_to_hub`: the upload to {repository} failed", advice, Exception):
        created = api.create_repo(repository, private=private or None, exist_ok=True)
        api.upload_folder(
            repo_id=created.repo_id,
            folder_path=folder,
            commit_message="Upload with thinbit",
            allow_patterns=[MANIFEST, *map(glob.escape, manifest["files"])],
            delete_patterns=STALE,
        )
    return str(created)
