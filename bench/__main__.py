"""The command line."""

import argparse
import importlib
import math
import re
import sys

from .. import kernels
from ..kernels.formats.dtypes import FLOATS
from . import algorithms, report, shapes


def _arch(text: str) -> str:
    if not re.fullmatch(r"sm_\d{2,3}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not an architecture such as sm_90")
    return text


def _shapes(text: str) -> str:
    try:
        shapes.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _norm(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m fusestep.bench")
    commands = parser.add_subparsers(dest="command", required=True)
    cpu = commands.add_parser("cpu", help="time steps beside each installed peer and the roofline")
    cuda = commands.add_parser("cuda", help="time steps on a GPU, and on its host")
    check = commands.add_parser("check", help="compare every algorithm and feature on a GPU with the CPU")
    inspect = commands.add_parser("inspect", help="show what the CUDA kernels compile to; needs no GPU")
    for command in (cpu, cuda):
        command.add_argument("--quick", action="store_true", help="smaller tensors and fewer rounds")
    cpu.add_argument(
        "--threads", type=int, default=kernels.get_num_threads(), help="for us and for the peers"
    )
    cpu.add_argument(
        "--only", metavar="TEXT", default="", help="only the rows whose section or name contains this"
    )
    for command, file in ((cpu, "fusestep-cpu.png"), (cuda, "fusestep-cuda.png")):
        command.add_argument("--plot", metavar="FILE", nargs="?", const=file, help="also draw the results")
    names = list(algorithms.KERNELS)
    for command, default in ((cuda, ["adamw"]), (check, names), (inspect, names)):
        command.add_argument(
            "--algorithm", nargs="+", type=str.lower, choices=names, default=default, metavar="NAME"
        )
    for command, dtypes in ((cpu, None), (cuda, None), (check, FLOATS)):
        command.add_argument("--dtype", nargs="+", type=str.lower, choices=FLOATS, default=dtypes)
    cpu.add_argument(
        "--algorithm", nargs="+", type=str.lower, choices=list(algorithms.KERNELS), metavar="NAME"
    )
    for command in (cpu, cuda):
        command.add_argument(
            "--shapes",
            nargs="+",
            type=_shapes,
            help=f"each a model ({', '.join(shapes.MODELS)}) or a list of tensors, such as 768x3072,12*768",
        )
        command.add_argument(
            "--state-dtype",
            nargs="+",
            type=str.lower,
            choices=(*FLOATS, "param", "8bit"),
            help="of our state",
        )
        command.add_argument(
            "--rounding", nargs="+", type=str.lower, choices=("compensated", "stochastic", "nearest")
        )
        command.add_argument("--clip-norm", metavar="NORM", type=_norm, help="for us and for the peers")
    check.add_argument("--only", metavar="TEXT", default="", help="only the checks whose name contains this")
    check.add_argument("--jobs", metavar="N", type=int, default=1, help="compile and check in N processes")
    cuda.add_argument("--only", choices=("device", "host"), help="one of the two tables")
    inspect.add_argument("--ptx", metavar="DIR", help="also write each kernel's PTX there")
    inspect.add_argument("--arch", nargs="+", type=_arch, default=["sm_90"])
    for command in (cpu, cuda, check, inspect):
        command.add_argument(
            "--json",
            metavar="FILE",
            nargs="?",
            const="-",
            help="write JSON to FILE, or print it in place of the tables",
        )
    return parser


def main() -> None:
    arguments = _parser().parse_args()
    try:
        report.check_writable(arguments.json, getattr(arguments, "plot", None))
        module = "inspection" if arguments.command == "inspect" else arguments.command
        importlib.import_module(f".{module}", __package__).main(arguments)
    except ImportError as error:
        extra = "cuda" if "cuda" in str(error) else "bench"
        sys.exit(f"{error}; install fusestep's `{extra}` extra")
    except (ValueError, OSError, MemoryError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
