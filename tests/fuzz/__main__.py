"""Compare mutants of the corpus's loops with their rewritten copies. The exit status is 1 if any differs."""

import argparse
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

from tests.fuzz.trial import start_process, try_seed


def verdicts(seeds, device, processes):
    if processes == 1:
        start_process()
        yield from map(partial(try_seed, device=device), seeds)
    else:
        with ProcessPoolExecutor(processes, get_context("spawn"), start_process) as pool:
            yield from pool.map(partial(try_seed, device=device), seeds)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100, help="the number of mutants")
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds, in place of a range")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--show", type=int, metavar="SEED", help="print one mutant, and how it ran")
    parser.add_argument("--source", action="store_true", help="with --show, print the mutant's whole file first")
    parser.add_argument("--verbose", action="store_true", help="print a line for every mutant")
    options = parser.parse_args()
    is_shown = options.show is not None
    seeds = [options.show] if is_shown else options.seeds or range(options.first, options.first + options.count)

    totals, counts, by_kind = Counter(), Counter(), {}
    for verdict in verdicts(seeds, options.device, options.processes):
        mutant, how = verdict.mutant, "fused" if verdict.is_fused else "declined"
        totals.update({how: 1, "differ": int(bool(verdict.differences)), "seconds": verdict.seconds})
        counts += verdict.counts
        for kind in verdict.differences:
            by_kind.setdefault(kind, []).append(mutant.seed)
        if is_shown and options.source:
            print(mutant.source, end="\n\n")
        if is_shown or options.verbose:
            print(f"{mutant.seed}: {mutant.name}, {verdict.seconds:.1f} s, {how} {verdict.reason}", flush=True)
        if is_shown or verdict.differences:
            print(verdict, end="\n\n", flush=True)

    print(f"{len(seeds)} mutants: {totals['fused']} fused, {totals['declined']} declined, {totals['differ']} differ")
    for kind, found in by_kind.items():
        print(f"  {kind}: {len(found)}, seeds {' '.join(map(str, found))}")
    for name, count in counts.items():
        print(f"{name}: {count}")
    print(f"CPU time for each mutant: {totals['seconds'] / len(seeds):.2f} s")
    return int(bool(by_kind))


if __name__ == "__main__":
    sys.exit(main())
