"""The tensor shapes of the models that the benchmarks step."""

import re
from collections.abc import Callable

Shapes = list[tuple[int, ...]]

TINY: Shapes = [(8, 16), (16,), (16, 2), (2,)]
MLP: Shapes = [(784, 128), (128,), (128, 64), (64,), (64, 10), (10,)]
MANY_SMALL: Shapes = [(256,)] * 1000


def gpt2_blocks(count: int) -> Shapes:
    layers = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
    block: Shapes = [shape for weight in layers for shape in (weight, weight[1:])]
    return (block + [(768,)] * 4) * count


def gpt2() -> Shapes:
    return [(50257, 768), (1024, 768), *gpt2_blocks(12), (768,), (768,)]


def narrowed(shapes: Shapes, factor: int) -> Shapes:
    return [tuple(size // factor for size in shape) for shape in shapes]


def resnet50() -> Shapes:
    convolutions = [(64, 3, 7, 7)]
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        convolutions.append((4 * width, channels, 1, 1))
        for _ in range(blocks):
            convolutions += [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            channels = 4 * width
    return [
        *(shape for weight in convolutions for shape in (weight, weight[:1], weight[:1])),
        (1000, 2048),
        (1000,),
    ]


MODELS: dict[str, Callable[[], Shapes]] = {
    "large": lambda: [(1 << 26,)],
    "gpt2": gpt2,
    "resnet50": resnet50,
    "small": lambda: MANY_SMALL,
}


def models_for(algorithm: str) -> list[str]:
    """Return the names of the models in which the algorithm has something to step."""
    return ["gpt2", "resnet50"] if algorithm == "muon" else list(MODELS)


def for_algorithm(text: str, algorithm: str) -> Shapes:
    """Return those of the shapes that the algorithm can step."""
    own = [shape for shape in parse(text) if algorithm != "muon" or len(shape) == 2]
    if not own:
        raise ValueError(f"Muon steps only matrices, and {text!r} has none")
    return own


def parse(text: str) -> Shapes:
    """Return the shapes for a model's name, or for a list such as "768x3072,3072,12*768x768"."""
    if model := MODELS.get(re.sub(r"[-_ ]", "", text.lower())):
        return model()
    shapes: Shapes = []
    for item in re.split(r"[,;\s]+", text.lower().strip(",; ")):
        if not (match := re.fullmatch(r"(?:([1-9]\d*)\*)?([1-9]\d*(?:x[1-9]\d*)*)", item)):
            raise ValueError(
                f"{text!r} is neither a model ({', '.join(MODELS)}) nor a list such as 768x3072,12*768"
            )
        shapes += [tuple(map(int, match[2].split("x")))] * int(match[1] or 1)
    return shapes
