"""Uploads an export to a model repository on the Hugging Face Hub."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import get_token, validate_repo_id

from qat.exporters import seal
from qat.exporters.destination import card_name
from qat.exporters.record import RECORD, RUNTIME_FILES, files_in, read_record
from qat.exporters.source_card import README

_MODEL_FILES = re.compile(r"config\.json|.*\.(safetensors|bin|onnx)")


@dataclass(frozen=True)
class Repository:
    """A repository that may take an export. `Repository.checked` finds out whether it may."""

    name: str
    """`OWNER/NAME`."""
    public: bool
    is_for_folder: bool
    """Whether the export is a folder. One that is a file can lie beside any other model."""

    @classmethod
    def checked(cls, name: str, public: bool, is_for_folder: bool) -> "Repository":
        """Refuse a name, a login or an existing repository that would not do. Nothing is created.

        A name without an owner is the user's own. The endpoint and the token are those that
        `huggingface_hub` is set up with.
        """
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise ValueError(
                f"--push-to-hub takes NAME or OWNER/NAME, of letters, digits and -_., not {name!r}"
            ) from None
        if get_token() is None:
            raise ValueError("--push-to-hub needs a login; run `hf auth login`, or set HF_TOKEN")
        try:
            repository = cls(_name_with_owner(name), public, is_for_folder)
            repository._existing_files()
        except Exception as error:  # The library's and its HTTP client's have no common class.
            raise ValueError(f"cannot push to {name}: {_one_line(error)}") from error
        return repository

    def push(self, export: Path) -> str:
        """Upload the export's own files in one commit, and return the repository's address.

        The export on disk does not change, whatever happens.
        """
        files = exported_files(export)
        api = HfApi()
        try:
            address = api.create_repo(self.name, private=not self.public, exist_ok=True)
            existing = self._existing_files()  # A run may have taken days since the first check.
            if not self.is_for_folder and README not in existing:
                files[README] = export.with_name(card_name(export))
            operations: list[CommitOperationAdd | CommitOperationDelete] = []
            operations += [CommitOperationAdd(name, path) for name, path in files.items()]
            if self.is_for_folder:  # A runtime would mix an earlier export's weights with these.
                stale = filter(RUNTIME_FILES.fullmatch, sorted(existing - files.keys()))
                operations += [CommitOperationDelete(name) for name in stale]
            api.create_commit(self.name, operations, commit_message="Upload a quantized model")
        except Exception as error:
            raise ValueError(
                f"the upload to {self.name} failed ({_one_line(error)}). The export is complete; "
                f"to try again, run: {self._command(export)}"
            ) from error
        return str(address)

    def _existing_files(self) -> set[str]:
        """Return what the repository holds, if it exists. Raise if the export must not go there."""
        api = HfApi()
        try:
            info = api.model_info(self.name)
        except RepositoryNotFoundError:
            return set()
        if not info.private and not self.public:
            raise ValueError("it is public; add --public to publish there, or choose another name")
        if info.private and self.public:
            raise ValueError("it is private; make it public on the Hub, or leave out --public")
        api.auth_check(self.name, write=True)
        names = {sibling.rfilename for sibling in info.siblings or ()}
        if self.is_for_folder and RECORD not in names and any(map(_MODEL_FILES.fullmatch, names)):
            raise ValueError("it holds a model that no export wrote; choose another name")
        return names

    def _command(self, export: Path) -> str:
        """Return the command line that uploads this export as it is."""
        words = ["qat", "export", str(export.absolute()), "--push-to-hub", self.name]
        if self.public:
            words.append("--public")
        return shlex.join(words)


def exported_files(export: Path) -> dict[str, Path]:
    """Return the files that an export wrote, by their names. Refuse any that were changed since.

    Only a folder's card may have been edited. Files that others put there are not among them.
    """
    if seal.is_intact(export):
        return _file_and_companions(export)
    record = None
    if export.is_dir():
        record = read_record(export)
    if record is None:
        raise ValueError(
            f"{export} is not an export as it was written; to make one of a model, give --output"
        )
    present = set(files_in(export))
    for name in record.files:
        is_there = name in present and not (export / name).is_symlink()
        if not is_there or (name != README and not record.is_intact(export, name)):
            raise ValueError(f"{export / name} is not as the export wrote it; export again")
    return {name: export / name for name in (*record.files, RECORD)}


def _file_and_companions(export: Path) -> dict[str, Path]:
    """Return an export that is one file, its card, and the exported files that the card names."""
    card = export.with_name(card_name(export))
    if not card.is_file():
        raise ValueError(f"the card of {export} is missing or was changed; export again")
    text = card.read_text(errors="replace")
    files = {export.name: export, card.name: card}
    for sibling in sorted(export.parent.iterdir()):
        is_named = re.search(rf"(?<![\w.-]){re.escape(sibling.name)}(?![\w.-])", text)
        if sibling.name not in files and is_named and seal.is_intact(sibling):
            files[sibling.name] = sibling
    return files


def _name_with_owner(name: str) -> str:
    """Return `OWNER/NAME`, unless the login shows that it cannot write there."""
    user = HfApi().whoami()
    role = user.get("auth", {}).get("accessToken", {}).get("role")
    if role == "read":
        raise ValueError("the token may only read; log in with one that may write")
    owner = name.rpartition("/")[0]
    if not owner:
        return f"{user['name']}/{name}"
    owners = [user["name"]]
    owners += [org["name"] for org in user.get("orgs", ()) if org.get("roleInOrg") != "read"]
    # A fine-grained token need not list the organisations that it may write to.
    if role != "fineGrained" and owner.lower() not in map(str.lower, owners):
        raise ValueError(f"this login writes only under {', '.join(owners)}")
    return name


def _one_line(error: Exception) -> str:
    # The command line takes "by peer" for the end of another rank.
    text = " ".join(str(error).split()).replace("by peer", "by the server")
    return text[:300] or type(error).__name__
