"""A diffusers pipeline as a class, settings and components, and the pipeline again from those."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from thinbit.compat.diffusers import CLASS_NAME, components_of
from thinbit.errors import ThinbitError, explained, first_line
from thinbit.files import read_json
from thinbit.io.hub import classes


@dataclass(frozen=True)
class Parts:
    kind: Any
    components: dict[str, Any]
    """The class of each, or None for one that the pipeline goes without."""
    settings: dict[str, Any]
    """The constructor's other arguments."""

    @classmethod
    def named(cls, place: Path, name: object, components: Mapping[str, Any], settings: Mapping[str, Any]) -> Self:
        """From the names that the file `place` gives. A component's is [library, class], or None."""
        kind = pipeline_class(place, name)
        for key in sorted({*components, *settings} - set(arguments_of(kind))):
            raise ThinbitError(f"{place}: names '{key}', which a {name} does not have. Check the file.")
        for key in sorted(set(components_of(kind)) - set(components)):
            raise ThinbitError(f"{place}: lacks the component '{key}', which a {name} has. Check the file.")
        return cls(kind, {key: _component_class(place, key, entry) for key, entry in components.items()}, {**settings})

    def assemble(self, place: object, components: Mapping[str, Any]) -> Any:
        advice = "Check that they belong together."
        with explained(f"{place}: its components do not make a {self.kind.__name__}", advice):
            return self.kind(**components, **self.settings)


def is_pipeline(value: object) -> bool:
    return classes.derives(type(value), classes.PIPELINES)


def pipeline_class(place: Path, name: object) -> Any:
    classes.import_diffusers(place.parent)
    kind = classes.find("diffusers", name, classes.PIPELINES)
    if kind is None:
        raise ThinbitError(
            f"{place}: {name!r} is not a pipeline of the installed diffusers, and no other code is run. Check the "
            "name, or upgrade diffusers."
        )
    return kind


def arguments_of(kind: Any) -> list[str]:
    return list(inspect.signature(kind.__init__).parameters)[1:]


def read_weightless(kind: Any, folder: Path) -> Any:
    """A scheduler, a tokenizer or a preprocessor."""
    try:
        if hasattr(kind, "from_config"):  # its from_pretrained takes a string in the file for a name on the hub
            config = read_json(folder / kind.config_name)
            if not isinstance(config, dict) or CLASS_NAME not in config:
                raise ValueError(f"{kind.config_name} is not a config")
            return kind.from_config(config)
        return kind.from_pretrained(str(folder), local_files_only=True, trust_remote_code=False)
    except ThinbitError:
        raise
    except Exception as error:
        if _lacks_sentencepiece(folder):  # transformers would ask for tiktoken, the last reader that it tried
            raise ThinbitError(
                f"{folder}: is a SentencePiece model. Install its reader: pip install sentencepiece protobuf"
            ) from error
        raise ThinbitError(
            f"{folder}: cannot be loaded as a {kind.__name__} ({first_line(error)}). Check its files."
        ) from error


def _lacks_sentencepiece(folder: Path) -> bool:
    from transformers.utils.import_utils import is_protobuf_available, is_sentencepiece_available

    needed = any(folder.glob("*.model")) and not (folder / "tokenizer.json").is_file()
    return needed and not (is_sentencepiece_available() and is_protobuf_available())


def _component_class(place: Path, key: str, entry: object) -> Any:
    if entry is None:
        return None
    library, name = entry if isinstance(entry, list) and len(entry) == 2 else (None, None)
    kind = classes.find(library, name, classes.COMPONENTS)
    if kind is None:
        raise ThinbitError(
            f"{place}: '{key}' is {entry}, which is not a component of the installed diffusers or transformers, and "
            "no other code is run. Check the name, or upgrade them."
        )
    return kind
