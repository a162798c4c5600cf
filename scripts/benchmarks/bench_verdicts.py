"""How often verdicts are wrong, and how many runs a race saves. It is a seeded simulation with no training.

python scripts/benchmarks/bench_verdicts.py [ROUNDS]
"""

import random
import statistics
import sys
from collections.abc import Callable, Sequence

from isorun.model.plan import RaceRules
from isorun.study.evidence import Sample
from isorun.study.race import counts_to_compare_at, still_in
from isorun.study.verdicts import compare_all

# Each gives one run's noise, whose mean is 0, given the number of its setting.
Noise = Callable[[random.Random, int], float]
NOISES: dict[str, Noise] = {
    "normal": lambda draws, _: draws.gauss(0, 1),
    "unequal spreads, 1 to 10": lambda draws, setting: draws.gauss(0, 10 if setting % 2 else 1),
    "counted, as an accuracy": lambda draws, _: round(draws.gauss(0, 1)),
    "heavy tails (t, 3 degrees)": lambda draws, _: draws.gauss(0, 1) / (draws.gammavariate(1.5, 2) / 3) ** 0.5,
    "skewed (exponential)": lambda draws, _: draws.expovariate(1) - 1,
    "skewed, unequal spreads": lambda draws, setting: (draws.expovariate(1) - 1) * (10 if setting % 2 else 1),
    "1 seed in 10 of every other setting collapses": lambda draws, setting: (
        draws.gauss(0, 1) + (setting % 2) * (100 * (draws.random() < 0.1) - 10)
    ),
}
# How far each setting is behind the best, in deviations of one run.
FIELDS: dict[str, Sequence[float]] = {
    "a grid with a few good settings": [0, 0.5, 1, 2, 3, 4, 6, 8, 12, 20],
    "even steps": list(range(10)),
    "a close field": [step / 4 for step in range(10)],
}
RULES = RaceRules(counts_to_compare_at(3, 30), None)


def draw(draws: random.Random, noise: Noise, gaps: Sequence[float], seeds: int) -> list[list[float]]:
    return [[gap + noise(draws, setting) for _ in range(seeds)] for setting, gap in enumerate(gaps)]


def sample_of(values: list[float], looks: int = 1, first_seed: int = 0) -> Sample:
    by_seed = dict(enumerate(values, first_seed)) if len(set(values)) > 1 else {}
    return Sample(dict(by_seed.items()), len(values), statistics.fmean(values), 0, looks)


def best_of(samples: list[Sample]) -> int:
    return min(range(len(samples)), key=lambda at: samples[at].mean or 0)


def calls_any_better(samples: list[Sample]) -> bool:
    """As `isorun compare` does by default, against the winner."""
    return any(row.verdict in ("better", "worse") for row in compare_all(samples, best_of(samples), 1, None))


def race(results: list[list[float]]) -> list[Sample]:
    """Returns each setting's seeds as the race leaves them."""
    counts, racing, looks = [0] * len(results), list(range(len(results))), len(RULES.counts)
    for count in RULES.counts:
        if len(racing) < 2:
            break
        for setting in racing:
            counts[setting] = count
        samples = [sample_of(results[setting][:count], looks) for setting in racing]
        racing = [racing[at] for at in still_in(samples, len(results), RULES, 1)]
    return [sample_of(values[:count], looks) for values, count in zip(results, counts, strict=True)]


def false_wins(noise: Noise, settings: int, seeds: int | None, rounds: int, *, is_paired: bool = True) -> float:
    """Returns the share of rounds in which one of several equal settings is called better. None is a race."""
    draws, wins = random.Random(0), 0
    for _ in range(rounds):
        results = draw(draws, noise, [0] * settings, seeds or RULES.counts[-1])
        fixed = (sample_of(values, 1, 0 if is_paired else 100 * at) for at, values in enumerate(results))
        wins += calls_any_better(list(fixed) if seeds else race(results))
    return wins / rounds


def race_against_fixed(gaps: Sequence[float], rounds: int) -> tuple[float, float, float]:
    """Returns how often a race and the most seeds for all find the best, and the race's share of the runs."""
    draws, by_race, by_fixed, runs = random.Random(0), 0, 0, 0
    for _ in range(rounds):
        results = draw(draws, NOISES["normal"], gaps, RULES.counts[-1])
        raced = race(results)
        by_race += best_of(raced) == 0
        by_fixed += best_of(list(map(sample_of, results))) == 0
        runs += sum(sample.runs for sample in raced)
    return by_race / rounds, by_fixed / rounds, runs / rounds / (len(gaps) * RULES.counts[-1])


def main(rounds: int) -> None:
    print("| Noise | 3 seeds | 5 seeds | 5, none shared | A race of 3 to 30 |\n|---|---|---|---|---|")
    for name, noise in NOISES.items():
        cells = [
            " / ".join(
                f"{100 * false_wins(noise, count, seeds, rounds, is_paired=is_paired):.1f}" for count in (2, 5, 20)
            )
            for seeds, is_paired in ((3, True), (5, True), (5, False), (None, True))
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print("\n| Field | A race finds the best | 30 seeds each do | The race's runs |\n|---|---|---|---|")
    for name, gaps in FIELDS.items():
        print("| {} | {:.1%} | {:.1%} | {:.0%} |".format(name, *race_against_fixed(gaps, rounds)))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 4000)
