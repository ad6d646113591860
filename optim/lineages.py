"""Which weight each path stands for, while a user moves entries between paths.

An accumulated gradient is kept by path, but belongs to its weight. So it follows an entry that is moved, and
stays where it is when an entry is copied, deleted or rolled back.
"""

from collections.abc import Collection

Lineage = object  # a token that an entry shares with its copies


class Lineages:
    def __init__(self) -> None:
        self.by_path: dict[str, Lineage] = {}  # A path keeps its lineage when its entry is deleted.
        self._homes: dict[Lineage, str] = {}  # where each was at the last `settle`
        self._visits: dict[Lineage, dict[str, None]] = {}  # where it has come or gone since, in order

    def copy(self) -> "Lineages":
        copy = Lineages()
        copy.by_path = dict(self.by_path)
        copy._homes = dict(self._homes)
        copy._visits = {lineage: dict(paths) for lineage, paths in self._visits.items()}
        return copy

    def put(self, path: str, lineage: Lineage) -> None:
        """Note a new entry. One that comes from none of this optimizer's carries on the path's lineage."""
        if lineage in self._homes:
            self.visit(path)
            self.by_path[path] = lineage
            self.visit(path)
        elif path not in self.by_path:
            self.by_path[path] = Lineage()
            self._homes[self.by_path[path]] = path

    def visit(self, path: str) -> None:
        """Note that a path's entry has come or is going."""
        if path in self.by_path:
            paths = self._visits.setdefault(self.by_path[path], {})
            paths.pop(path, None)
            paths[path] = None

    def settle(self, present: Collection[str]) -> dict[str, str]:
        """Give each lineage one path again, and return the former path of each that has moved.

        It stays at home if it still has an entry there. Otherwise it goes to the first path that has one, or
        failing that to the last that had.
        """
        if not self._visits:
            return {}
        settled: dict[str, tuple[Lineage, str]] = {}
        visited: set[str] = set()
        for lineage, paths in self._visits.items():
            home = self._homes.pop(lineage)
            holders = [path for path in (home, *paths) if self.by_path[path] is lineage and path in present]
            path = holders[0] if holders else next(reversed(paths))
            if path not in settled or self.by_path[path] is lineage:
                settled[path] = (lineage, home)
            visited.update(paths, [home])
        self._visits.clear()
        for path in visited:
            del self.by_path[path]
        for path, (lineage, _) in settled.items():
            self.by_path[path] = lineage
            self._homes[lineage] = path
        for path in visited.intersection(present):
            self.put(path, None)
        return {path: home for path, (_, home) in settled.items() if path != home}
