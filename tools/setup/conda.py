"""Installs a list of pinned conda-forge packages into a prefix, with no solver and no conda program."""

import argparse
import asyncio
import os
import sys
from pathlib import Path

import rattler

CHANNEL = "conda-forge"


def pinned_record(line: str) -> rattler.RepoDataRecord:
    """Turns `SUBDIR/FILE SHA256` into a record. The installer refuses a download with any other hash."""
    path, sha256 = line.split()
    subdir, file_name = path.split("/")
    name, version, build = file_name.removesuffix(".conda").removesuffix(".tar.bz2").rsplit("-", 2)
    package = rattler.PackageRecord(name, version, rattler.BuildString(build), 0, subdir, sha256=bytes.fromhex(sha256))
    base = rattler.Channel(CHANNEL).base_url
    return rattler.RepoDataRecord(package, file_name, base + path, base)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("pins", type=Path, nargs="+")
    args = parser.parse_args()
    lines = [line for pins in args.pins for line in pins.read_text().splitlines()]
    records = [pinned_record(line) for line in lines if not line.startswith("#")]
    asyncio.run(rattler.install(records, args.prefix.resolve(), show_progress=sys.stderr.isatty()))


if __name__ == "__main__":
    main()
    # rattler's threads may still call into Python while it shuts down, which now and then aborts a finished install.
    os._exit(0)
