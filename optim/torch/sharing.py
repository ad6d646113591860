"""`share_memory`, which torch's Adagrad has for training in several processes."""

from .optimizer import TorchOptimizer, link_of
from .state import slot_names


class Shareable(TorchOptimizer):
    """The base of the torch classes whose namesakes have state before the first step, and can share it."""

    def share_memory(self) -> None:
        """Make every parameter's state now, and move it to shared memory, as torch's Adagrad does."""
        link = link_of(self)
        link.make_state(self.state, for_all=True)
        for path, param in link.params.items():
            entry = self.state.get(param, {})
            for name in entry.keys() & slot_names(link.stepper.settings.part_for(path).algorithm):
                entry[name].share_memory_()
