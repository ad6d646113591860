"""The CPU benchmark's results as tables and as a plot."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .report import duration, table
from .timing import ratio

Row = dict[str, Any]
ON_TORCH = "fusestep on torch"


def _ratio(row: Row, name: str, base: str) -> float:
    return ratio(row["times"][name], row["times"][base])


def _time(row: Row, name: str) -> str:
    timing = row["times"][name]
    return f"{duration(timing['seconds'])} ±{timing['spread'] / 2:.0%}"


def _times(row: Row) -> Row:
    return {name: _time(row, name) for name in row["times"]}


def _fastest(row: Row, family: str | None = None) -> str | None:
    """Return the fastest peer, or the fastest of those whose name's first word is `family`."""
    names = [
        name
        for name in row["times"]
        if name not in ("fusestep", ON_TORCH, "roofline", "AdamW")
        and family in (None, name.partition(" ")[0].rstrip(","))
    ]
    return min(names, key=lambda name: row["times"][name]["seconds"], default=None)


def _peers(row: Row) -> Row:
    best = _fastest(row)
    cells = {"speed-up": f"{_ratio(row, best, 'fusestep'):.2f}x" if best else ""}
    if best and ON_TORCH in row["times"]:
        cells["on torch tensors"] = f"{_ratio(row, best, ON_TORCH):.2f}x"
    cells["fusestep"] = _time(row, "fusestep")
    if "roofline" in row["times"]:
        cells["of roofline"] = f"{_ratio(row, 'roofline', 'fusestep'):.0%}"
    for family in ("numpy", "torch", "optax", "DeepSpeed", "bitsandbytes", "torchao"):
        if name := _fastest(row, family):
            cells[family] = _time(row, name) + name.removeprefix(family)
    return cells | ({"other results": ", ".join(row["left_out"])} if row["left_out"] else {})


def _beside_one(row: Row, as_cost: bool = False) -> Row:
    (peer,) = row["times"].keys() - {"fusestep"}
    times = _times(row)
    gain = _ratio(row, peer, "fusestep")
    verdict = {"time ratio": f"{1 / gain:.2f}"} if as_cost else {"speed-up": f"{gain:.2f}x"}
    return verdict | {"fusestep": times["fusestep"], "peer": f"{times[peer]} {peer}"}


def _roofline(row: Row) -> Row:
    per_element = f"{row['times']['fusestep']['seconds'] / row['elements'] * 1e9:.2f} ns"
    return {
        "of roofline": f"{_ratio(row, 'roofline', 'fusestep'):.0%}",
        "per element": per_element,
        **_times(row),
    }


def _format(row: Row) -> Row:
    return {
        "time ratio": f"{_ratio(row, 'fusestep', 'float32'):.2f}",
        "instructions alone": f"{_ratio(row, 'cached', 'float32') / row['cached_share']:.2f}",
        **{name: _time(row, name) for name in ("fusestep", "float32")},
    }


def _algorithm(row: Row) -> Row:
    best = _fastest(row)
    times = row["times"]
    return {
        "fusestep": _time(row, "fusestep"),
        "of roofline": f"{_ratio(row, 'roofline', 'fusestep'):.0%}" if "roofline" in times else "",
        "of AdamW's time": f"{_ratio(row, 'fusestep', 'AdamW'):.2f}" if "AdamW" in times else "",
        "speed-up": f"{_ratio(row, best, 'fusestep'):.2f}x" if best else "",
        "fastest peer": f"{_time(row, best)} {best}" if best else "",
    }


def _memory(row: Row) -> Row:
    buffers = row["buffer_bytes"]
    extra = row["extra_bytes"]
    return {
        "buffers": f"{buffers / 1e6:.0f} MB",
        "peak above them": f"{extra / 1e6:.2f} MB ({extra / buffers:.2%})",
    }


def _growth(row: Row) -> Row:
    show = (lambda size: f"{size / 1e6:.2f} MB") if row["is_memory"] else duration
    return {
        "ratio": f"{row['large'] / row['small']:.1f}",
        f"{row['size']:,}": show(row["small"]),
        f"{10 * row['size']:,}": show(row["large"]),
    }


_SECTIONS: dict[str, tuple[str, Callable[[Row], Row]]] = {
    "peers": ("Beside the fastest peer (float32 AdamW unless stated)", _peers),
    "chosen": ("Beside the fastest peer", _peers),
    "loops": ("Loops in which things change (float32 Adam unless stated)", _beside_one),
    "raw": ("A new 30% of 200,000 rows in each step, and whole steps by a kernel function", _beside_one),
    "compiled": ("Inside `@njit`, for each row of a small table (float32 Adam)", _beside_one),
    "broadcast": ("A scale for each row and bounds for each column (float32 Adam)", _beside_one),
    "drop-in": (
        "As a torch optimizer (float32; AdamW with new gradients in every step, unless stated)",
        _beside_one,
    ),
    "features": ("What a feature costs (float32 AdamW)", partial(_beside_one, as_cost=True)),
    "first step": ("A first step, for each tensor, by their number", _times),
    "growth": ("Ten times the tensors, groups or parts (the least CPU time of each)", _growth),
    "formats": ("Beside our float32 step (large, AdamW)", _format),
    "algorithms": ("Other algorithms (large, float32)", _algorithm),
    "scaling": ("By number of parameters (float32 AdamW)", _roofline),
    "blas": (
        "Matrix products, then a step",
        lambda row: {"time ratio": f"{_ratio(row, 'all threads', 'one thread'):.2f}", **_times(row)},
    ),
    "start-up": ("In a new process", _times),
    "memory": ("Memory", _memory),
}


def text(results: dict[str, Any]) -> str:
    parts = [", ".join(f"{name} {value}" for name, value in results["machine"].items())]
    large = "1 GPT-2 block, 7M" if results["quick"] else "6 GPT-2 blocks, 42M"
    has_large = any(row["section"] != "chosen" for row in results["rows"])
    parts.append(
        "Medians, ± half the interquartile range." + (f' "Large" is {large} values.' if has_large else "")
    )
    for section, (title, cells) in _SECTIONS.items():
        if rows := [
            {"work": row["name"], **cells(row)} for row in results["rows"] if row["section"] == section
        ]:
            parts += [f"### {title}", table(rows)]
    return "\n\n".join(parts)


def plot(results: dict[str, Any], file: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    bars, curve = figure.subplots(1, 2, width_ratios=(3, 2))
    rows = [
        (row, best)
        for row in results["rows"]
        if row["section"] in ("peers", "chosen") and (best := _fastest(row))
    ]
    gains = [_ratio(row, best, "fusestep") - 1 for row, best in rows]  # Bars start at 1, so losses go left.
    drawn = bars.barh([row["name"] for row, _ in rows], gains, left=1, log=True)
    bars.bar_label(drawn, [f"{_ratio(row, best, 'fusestep'):.2f}x {best}" for row, best in rows], padding=3)
    bars.axvline(1, color="black", linewidth=1)
    bars.margins(x=0.7)
    bars.xaxis.set_major_formatter("{x:g}x")
    bars.invert_yaxis()
    bars.set(xlabel="fastest peer's time / ours")
    if sizes := [row for row in results["rows"] if row["section"] == "scaling"]:
        for name, style in (("fusestep", "o-"), ("roofline", "k--")):
            times = [row["times"][name]["seconds"] / row["elements"] * 1e9 for row in sizes]
            curve.semilogx([row["elements"] for row in sizes], times, style, label=name)
        curve.legend()
    curve.set(xlabel="parameters", ylabel="ns per element, float32 AdamW", ylim=(0, None))
    figure.suptitle("{cpu}, {threads} threads".format(**results["machine"]))
    figure.savefig(file, dpi=100)
