"""Uploading a sweep's results."""

from collections.abc import Mapping

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from thinbit.errors import ThinbitError, first_line

DATASETS = "datasets/"


def repository(name: str) -> tuple[str, str]:
    """Its id and its type."""
    is_dataset = isinstance(name, str) and name.startswith(DATASETS) and name.count("/") == 2
    found = name.removeprefix(DATASETS) if is_dataset else name
    try:
        validate_repo_id(found)
        if not isinstance(found, str):
            raise ValueError
    except ValueError as error:
        raise ThinbitError(f"repo: {name!r} is not a repository. Give USER/NAME or datasets/USER/NAME.") from error
    return found, "dataset" if is_dataset else "model"


def upload(name: str, files: Mapping[str, bytes]) -> str:
    """In one commit, whose address it returns. A repository that does not exist is made, as a private one."""
    repo, kind = repository(name)
    try:
        api = HfApi()
        repo = api.create_repo(repo, repo_type=kind, private=True, exist_ok=True).repo_id
        operations = [CommitOperationAdd(file, content) for file, content in files.items()]
        return str(api.create_commit(repo, operations, repo_type=kind, commit_message="Add train-tune results"))
    except Exception as error:
        raise ThinbitError(
            f"{name}: the upload failed ({first_line(error)}). Nothing is lost. "
            "Check the name, the network and your login (hf auth login), and try again."
        ) from error
