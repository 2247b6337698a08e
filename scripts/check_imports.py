#!/usr/bin/env python3
"""Checks that no two Rust files import each other, apart from a module and its children."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CRATES = [
    "admin",
    "cli",
    "common",
    "compare",
    "controller",
    "engines",
    "filter/core",
    "filter/extproc",
    "filter/native",
    "filter/wasm",
    "filter/wire",
    "istio",
    "measure",
    "render",
    "standalone",
]
# A path that starts at crate, super or self. It may end in a list of names in braces.
PATH = re.compile(r"\b((?:crate|super|self)(?:::\w+)*)(?:::\{([^;]*)\};)?")

Module = tuple[str, ...]


def module_of(file: Path, source: Path) -> Module:
    parts = file.relative_to(source).with_suffix("").parts
    return parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts


def resolve(path: str, within: Module) -> Module:
    resolved = list(within)
    for part in path.split("::"):
        if part == "crate":
            resolved = []
        elif part == "super":
            resolved = resolved[:-1]
        elif part != "self":
            resolved.append(part)
    return tuple(resolved)


def named_paths(file: Path, module: Module) -> Iterator[Module]:
    """The absolute paths that a file names, apart from those in its comments and its tests."""
    code = file.read_text().split("#[cfg(test)]\nmod tests {")[0]
    for path, names in PATH.findall(re.sub(r"//.*", "", code)):
        for name in re.findall(r"[\w:]+", names) or ["self"]:
            yield resolve(f"{path}::{name}", module)


def is_within(inner: Module, outer: Module) -> bool:
    return inner[: len(outer)] == outer


def mutual_imports(source: Path) -> Iterator[str]:
    files = {module_of(file, source): file for file in source.rglob("*.rs")}
    imports = {
        (module, max((known for known in files if is_within(path, known)), key=len))
        for module, file in files.items()
        for path in named_paths(file, module)
    }
    for one, other in sorted(imports):
        if one < other and (other, one) in imports and not is_within(other, one):
            yield f"{files[one]} and {files[other]} import each other"


def main() -> None:
    problems = [problem for crate in CRATES for problem in mutual_imports(ROOT / crate / "src")]
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
