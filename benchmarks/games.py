"""How well the games' oracles play. Run `python benchmarks/games.py [GAME...] [-o KEY=VALUE...]`.

Each oracle plays generated tasks through the agent loop, beside a player who moves at random.
With --every-layout, the Minesweeper oracle also plays every board of the default size, for its exact rate.
"""

import argparse
from itertools import combinations

from outrider import Script, evaluate
from outrider.core.display import number, percent, percent_range
from outrider.envs.minesweeper import Minefield, Minesweeper, minable
from outrider.envs.sokoban import Sokoban
from outrider.envs.sudoku import Sudoku
from outrider.inference.scripted import Demonstrator

GAMES = {"minesweeper": (Minesweeper, 2000), "sokoban": (Sokoban, 200), "sudoku": (Sudoku, 100)}


def at_random(game: type) -> type:
    class AtRandom(game):
        def demonstrate(self) -> Script:
            return self.cheats()["moving at random"]()

    return AtRandom


def every_layout() -> None:
    game, wins, played = Minesweeper(), 0, 0
    for mines in combinations(minable(game.size), game.mines):
        board = Minefield.start(game.size, mines, game.search_budget)
        if not board.is_won:
            while not board.is_won and not (step := board.play(board.best_move())).is_lost:
                board = step.position
            wins, played = wins + board.is_won, played + 1
    print(f"minesweeper, every layout that needs a move: {wins} of {played}, {percent(wins / played)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("games", nargs="*", metavar="GAME", help=f"Default: {', '.join(GAMES)}.")
    parser.add_argument("-o", dest="options", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--limit", type=int, help="Games of each. Default: 2,000, 200 and 100.")
    parser.add_argument("--every-layout", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.games) - set(GAMES):
        parser.error(f"there is no game {min(unknown)!r}")
    for name in arguments.games or GAMES:
        game, count = GAMES[name]
        options = dict(option.split("=", 1) for option in arguments.options)
        options["train_tasks"] = arguments.limit or count
        for player, played in ("oracle", game), ("random", at_random(game)):
            summary = evaluate(played, Demonstrator(), options=options, split="train")
            print(
                f"{name}, {player}: wins {percent(summary.success_rate)} ({percent_range(summary.interval)}) "
                f"of {summary.episodes}, completion {percent(summary.metrics.get('completion'))}, "
                f"{number(summary.mean_turns)} moves, {summary.errors} errors"
            )
    if arguments.every_layout:
        every_layout()


if __name__ == "__main__":
    main()
