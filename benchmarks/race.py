"""Time Unspool and several settings of a peer in turns, and report it beside the best of those."""

from statistics import median

import numpy as np

from benchmarks.common import duration, row

_STILL_IN = 1.15  # times the quickest setting's time


class Race:
    def __init__(self, setup, measure, ours, peers, *, rounds=None):
        """`measure(side, round)` returns seconds, or several. A setting that is well behind in all of them drops out."""
        self._ours, self._peers = ours, dict(peers)
        self._times = {side: [] for side in (ours, *peers.values())}
        for round in range(rounds or setup.rounds):
            for side in (ours, *self._peers.values()):
                self._times[side].append(np.atleast_1d(measure(side, round)))
            usual = {name: np.median(self._times[side], axis=0) for name, side in self._peers.items()}
            best = np.min(list(usual.values()), axis=0)
            self._peers = {name: peers[name] for name, times in usual.items() if (times <= best * _STILL_IN).any()}

    def rates(self, workload, tokens, target, *, part=0):
        return self._row(
            workload,
            lambda time: f"{tokens / time:.3g} tok/s" if tokens / time < 100 else f"{tokens / time:.0f} tok/s",
            target,
            part,
        )

    def times(self, workload, target):
        return self._row(workload, duration, target, 0)

    def _row(self, workload, show, target, part):
        def times(side):
            return np.array(self._times[side])[:, part]

        name = min(self._peers, key=lambda name: median(times(self._peers[name])))
        ours, theirs = times(self._ours), times(self._peers[name])
        ratios = theirs / ours
        result = f"{median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
        beside = f"{name}: {show(median(theirs))}"
        judged = (f"{target}x", bool(median(ratios) >= target)) if target else ()
        return row(workload, show(median(ours)), beside, result, *judged)
