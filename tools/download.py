"""Fetch, verify and unpack TAU sets from Zenodo.

python tools/download.py device city evaluation
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from support import cli, download
from support.datasets import TAU_DIRECTORIES
from support.utils import run_script


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("sets", nargs="+", choices=list(TAU_DIRECTORIES))
    parser.add_directory_options("datasets")
    parser.add_download_options()
    args = parser.parse_args(argv)
    for directory in download.download_sets(args.sets, cli.get_options(args)):
        print(directory)


if __name__ == "__main__":
    run_script(main)
