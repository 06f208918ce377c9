"""Draw the papers' figures, and those of your runs, as PNG files.

python tools/figures.py decomposition [AUDIO]   S_long and S_short beside the HPSS parts
python tools/figures.py losses                  the paper's figures 5 and 6
python tools/figures.py wavelets                the report's figure 1
python tools/figures.py mapping DIRECTORY       the report's figures 2 and 3, also as numbers
python tools/figures.py curves RUN [RUN ...]    a RUN is a system's ID or a run directory
python tools/figures.py confusion RUN [RUN ...] of one run, or of an ensemble
python tools/figures.py robustness              seen against unseen accuracy, all systems
python tools/figures.py agreement               each system against its published accuracy
python tools/figures.py setting NAME [ID ...]   accuracy against a numeric setting, such as size
"""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import paper_figures
import run_figures
lazy from matplotlib import rcParams

from support import cli, results
from support.utils import UserError, log, run_script

INPUT_COUNTS = {
    "decomposition": range(2),
    "losses": range(1),
    "wavelets": range(1),
    "mapping": range(1, 2),
    "curves": range(1, 101),
    "confusion": range(1, 101),
    "robustness": range(101),
    "agreement": range(101),
    "setting": range(1, 102),
}


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("figure", choices=list(INPUT_COUNTS))
    parser.add_argument("inputs", nargs="*", metavar="INPUT")
    parser.add_argument("--out", type=Path, default=Path("figures"), help="default: figures/")
    parser.add_argument("--dataset", help="whose runs to draw")
    parser.add_argument("--reference", default="a", help="the device that mapping maps to")
    parser.add_directory_options("runs")
    args = parser.parse_intermixed_args(argv)
    if len(args.inputs) not in INPUT_COUNTS[args.figure]:
        parser.error(f"{args.figure} cannot be drawn from {len(args.inputs)} inputs")
    if not find_spec("matplotlib"):
        raise UserError("the figures need matplotlib; run `pip install matplotlib`")
    os.environ["MPLBACKEND"] = "agg"  # a notebook sets a backend that this environment may lack

    rcParams["text.parse_math"] = False  # a class may be named $x$
    rcParams["figure.constrained_layout.use"] = True

    if args.figure == "mapping":
        figure = paper_figures.draw_mapping(args.inputs[0], args.reference.lower())
    elif args.figure in ("decomposition", "losses", "wavelets"):
        figure = getattr(paper_figures, f"draw_{args.figure}")(*args.inputs)
    elif args.figure == "setting":
        name, *ids = args.inputs
        selected = results.load_results(ids, [args.runs], args.dataset, validate=False)
        results.mark_versions(selected)
        figure = run_figures.draw_setting(selected, name)
    else:
        selected = [results.resolve_result(run, [args.runs], args.dataset) for run in args.inputs]
        selected = selected or results.load_results([], [args.runs], args.dataset, validate=False)
        results.mark_versions(selected)
        figure = getattr(run_figures, f"draw_{args.figure}")(selected)
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / f"{args.figure}.png"
    figure.savefig(path, dpi=110)
    log(f"wrote {path}")


if __name__ == "__main__":
    run_script(main)
