"""What the names of GGUF files say: which are parts of one model, and which a tag picks."""

import re
from collections.abc import Iterable

from cake.checkpoint.spec import CheckpointError

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
# Repositories also keep vision encoders, importance matrices and drafting heads as GGUF.
_EXTRA = re.compile(r"mmproj|imatrix\.gguf|(^|/)(imatrix|(mtp|dflash|dspark|eagle3)-)[^/]*$")


def parts(name: str) -> list[str]:
    """The names of all the files that belong with this one, in order."""
    if not (found := _PART.fullmatch(name)) or not int(found[2]):
        return [name]
    return [f"{found[1]}-{n + 1:05}-of-{found[2]}.gguf" for n in range(int(found[2]))]


def models(files: Iterable[str]) -> dict[str, str]:
    """Each model's file or first part, by what the names of all its parts share."""
    found = {}
    for file in sorted(files):
        if file.endswith(".gguf") and not _EXTRA.search(file):
            part = _PART.fullmatch(file)
            stem = part[1] if part else file.removesuffix(".gguf")
            found[stem] = f"{stem}-00001-of-{part[2]}.gguf" if part else file
    return found


def choose(files: Iterable[str], wanted: str) -> str:
    """The file, or first part, that a name or a tag such as Q4_K_M picks."""
    if wanted.endswith(".gguf"):
        return parts(wanted)[0]
    # UD-Q4_K_M is another mix than Q4_K_M.
    tag = re.compile(rf"(^|(?<!UD)[-_./]){re.escape(wanted)}($|[-./])", re.IGNORECASE)
    known = models(files)
    found = [file for stem, file in known.items() if tag.search(stem)]
    if len(found) != 1:
        problem = "several GGUF files match" if found else "no GGUF file matches"
        choices = ", ".join(found or known.values()) or "none"
        raise CheckpointError(f"{problem} {wanted!r}; the choices for REPO:FILE are: {choices}")
    return found[0]
