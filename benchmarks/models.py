"""Today's shapes and formats beside llama-server at its best settings, over HTTP on both sides."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np

from benchmarks import peers, shapes
from benchmarks.common import first_piece, seconds
from benchmarks.llama_server import servers_for
from benchmarks.products import hardware
from benchmarks.race import Race

_PROMPT_TARGETS = {"qwen3.5-4b": 2, "gpt-oss-20b": 4}
_DEEP_LAYERS = {"llama-8b": 1, "qwen3-30b-a3b": 2, "qwen3.5-4b": 4, "gemma3-4b": 6, "gpt-oss-20b": 2}
"""At least one of each kind of layer, in the real model's proportions."""


@contextmanager
def written(setup, shape, layers=None):
    """The set-up, with a file of that shape."""
    with TemporaryDirectory() as folder:
        shapes.write(shape, path := Path(folder, "model.gguf"), layers)
        yield replace(setup, path=path)


@contextmanager
def sides(setup, shape, settings, *, slots, each, layers=None):
    """The set-up with that shape's file, our server, and llama-server with each of its settings."""
    with (
        written(setup, shape, layers) as setup,
        peers.unspool_server(setup, "--context", each, "--max-sequences", max(2, slots)) as url,
        servers_for(setup, settings, "completions", slots=slots, each=each) as servers,
    ):
        ours = partial(peers.stream, url, "completions", draft=False)  # a random model can repeat itself
        for side in (ours, *servers.values()):  # which reads every expert in
            list(side(prompt=random_tokens(64, 0), max_tokens=2))
        yield setup, ours, servers


def random_tokens(count, *seed):
    return np.random.default_rng(seed).integers(100, 40_000, count).tolist()


def _bytes_a_token(path, keys):
    tensors = {tensor.name: tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors}
    used = keys.get("expert_used_count", 1) / keys.get("expert_count", 1)
    looked_up = tensors["token_embd.weight"] * ("output.weight" in tensors)
    return sum(size * (used if "_exps" in name else 1) for name, size in tensors.items()) - looked_up


def shallow(setup):
    count, streams = setup.size((32, 8), (2, 2))
    settings = [f"{flags} --cache-ram 0 -ctxcp 0" for flags in ("-fa on", "-fa off")]
    for name in setup.shapes:
        with sides(setup, shapes.SHAPES[name], settings, slots=streams, each=2304) as (own, ours, servers):

            def stream(side, round):
                first, whole = first_piece(lambda: side(prompt=random_tokens(4, 1, round), max_tokens=count + 1))
                return whole - first

            def together(side, round):
                return peers.at_once(side, [random_tokens(4, 2, round, one) for one in range(streams)], count // 2)

            race = Race(own, stream, ours, servers, rounds=2 * own.rounds - 1)  # more, since each is so short
            reading = _bytes_a_token(own.path, shapes.SHAPES[name].keys) * count / 1e9
            # After the race, since measuring memory disturbs whoever runs next.
            rounds = range(2 * own.rounds, 3 * own.rounds)
            share = np.median([reading / stream(ours, round) / hardware(own.threads)[1] for round in rounds])
            yield race.rates(
                f"{name}: one stream, at {share:.0%} of memory bandwidth", count, None if share >= 0.9 else 1.4
            )
            for length in setup.size((256, 2048), (8,)):

                def prompt(side, round):
                    return seconds(lambda: list(side(prompt=random_tokens(length, 3, length, round), max_tokens=1)))

                target = _PROMPT_TARGETS.get(name, 1.5)
                yield Race(own, prompt, ours, servers).rates(f"{name}: a prompt of {length:,}", length, target)
            yield Race(own, together, ours, servers).rates(f"{name}: {streams} streams", streams * count // 2, 2)


def deep(setup):
    """Where coding agents live. Only fused attention is tried, since the other takes llama-server far longer to get there."""
    depth, more, count = setup.size((16_000, 256, 24), (64, 8, 2))
    for name in filter(_DEEP_LAYERS.get, setup.shapes):
        sizes = {"slots": 1, "each": depth + 2048, "layers": _DEEP_LAYERS[name]}
        with sides(setup, shapes.SHAPES[name], ["-fa on --cache-ram 0"], **sizes) as (own, ours, servers):
            tokens = random_tokens(depth + more * setup.rounds, 4)
            for side in (ours, *servers.values()):
                list(side(prompt=tokens[:depth], max_tokens=1))

            def prompt(side, round):
                return seconds(lambda: list(side(prompt=tokens[: depth + more * (round + 1)], max_tokens=1)))

            def stream(side, round):
                first, whole = first_piece(
                    lambda: side(prompt=tokens + random_tokens(8, 5, round), max_tokens=count + 1)
                )
                return whole - first

            yield Race(own, prompt, ours, servers).rates(
                f"{name}: {more} more prompt tokens, {depth:,} deep", more, 2.5
            )
            yield Race(own, stream, ours, servers).rates(f"{name}: one stream, {depth:,} deep", count, 2.5)


ALL = [shallow, deep]
