"""Installs one conda-forge package into a folder. tools.py runs this with py-rattler at hand."""

import asyncio
import os
import sys
from pathlib import Path

import rattler  # type: ignore[import-not-found]


async def install(folder: Path, spec: str) -> None:
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=machine)
    await rattler.install(records, folder, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(install(Path(sys.argv[1]), sys.argv[2]))
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(0)
