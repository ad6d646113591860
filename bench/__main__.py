"""The command line."""

import argparse
import re
import sys

from .. import kernels


def _arch(text: str) -> str:
    if not re.fullmatch(r"sm_\d{2,3}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not an architecture such as sm_90")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m fusestep.bench")
    commands = parser.add_subparsers(dest="command", required=True)
    cpu = commands.add_parser("cpu", help="time steps beside each installed peer and the roofline")
    cuda = commands.add_parser("cuda", help="check and time steps on a GPU")
    inspect = commands.add_parser("inspect", help="show what the CUDA kernels compile to; needs no GPU")
    for command in (cpu, cuda):
        command.add_argument("--quick", action="store_true", help="smaller tensors and fewer rounds")
    cpu.add_argument(
        "--threads", type=int, default=kernels.get_num_threads(), help="for us and for the peers"
    )
    cpu.add_argument(
        "--only", metavar="TEXT", default="", help="only the rows whose section or name contains this"
    )
    cpu.add_argument(
        "--plot", metavar="FILE", nargs="?", const="fusestep-cpu.png", help="also draw the results"
    )
    names = kernels.jit.__all__
    inspect.add_argument(
        "--algorithm", nargs="+", type=str.lower, choices=names, default=names, metavar="NAME"
    )
    inspect.add_argument("--arch", nargs="+", type=_arch, default=["sm_90"])
    for command in (cpu, cuda, inspect):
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
        from . import report

        report.check_writable(arguments.json, getattr(arguments, "plot", None))
        if arguments.command == "cpu":
            from . import cpu

            cpu.main(arguments)
        elif arguments.command == "cuda":
            from . import cuda

            cuda.main(arguments)
        else:
            from . import inspection

            inspection.main(arguments)
    except ImportError as error:
        extra = "cuda" if "cuda" in str(error) else "bench"
        sys.exit(f"{error}; install fusestep's `{extra}` extra")
    except (ValueError, OSError, MemoryError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
