"""Raw generation: one stream, many, and starting up."""

import subprocess
import sys
from contextlib import ExitStack

from benchmarks import peers
from benchmarks.common import STORIES, alternately, duration, faster, row, seconds, sooner, words


def together(model, prompts, count, **options):
    return seconds(
        lambda: [r.wait() for r in model.generate_many(prompts, max_tokens=count, ignore_eos=True, **options)]
    )


def one_stream(setup):
    count = setup.size(128, 8)
    with setup.load() as model, peers.bare_loop(setup) as bare, peers.llama(setup, flash_attn=False) as llama:

        def ours(round, **options):
            return count / seconds(
                lambda: list(model.generate(STORIES[round], max_tokens=count, ignore_eos=True, **options))
            )

        def bare_rate(round):
            return count / seconds(lambda: bare(model.tokenize(STORIES[round]), [100] * (count - 1)))

        rates = alternately(
            setup.size(5, 1),
            ours=ours,
            bare=bare_rate,
            llama=lambda round: count / seconds(lambda: peers.complete(llama, STORIES[round], count)),
            hooked=lambda round: ours(round + 8, transform=lambda input_ids, next_probs, token: token),
        )
    yield faster("one stream of fresh prose, drafts on", rates["ours"], "bare loop", rates["bare"], 0.97)
    yield faster("the same", rates["ours"], "`Llama`", rates["llama"], 1)
    yield faster("the same with a transform", rates["hooked"], "without", rates["ours"], 0.95)


def many_streams(setup):
    count = setup.size(64, 4)
    with ExitStack() as stack:
        model, llama = stack.enter_context(setup.load()), stack.enter_context(peers.llama(setup, flash_attn=False))
        url = setup.llama_server and stack.enter_context(peers.llama_server(setup, slots=16, each=768))
        for streams in (8, 16):

            def prompts(round, streams=streams):
                return [f"{round}{streams}{number}. {story}" for number, story in enumerate(STORIES[:streams])]

            sides = {"ours": lambda round: together(model, prompts(round), count)}
            if streams == 8:
                sides["`Llama`"] = lambda round: seconds(
                    lambda: [peers.complete(llama, p, count) for p in prompts(round)]
                )
            if url:
                sides["llama-server"] = lambda round: peers.at_once(url, prompts(round), count)
            rates = {name: streams * count / time for name, time in alternately(setup.size(2, 1), **sides).items()}
            ours = rates.pop("ours")
            yield from (
                faster(f"{streams} streams", ours, n, rate, 2.5 if n == "`Llama`" else 1) for n, rate in rates.items()
            )
        if url:
            workload, first, second = (
                "16 requests at once, one 500-token prompt",
                words(model, 500, 3),
                words(model, 500, 40),
            )
            ours = together(model, [first] * 16, count)
            yield sooner(workload, ours, "llama-server, 16 slots", peers.at_once(url, [first] * 16, count), 3)
            yield sooner("the same", ours, "llama-server, `n=16`", peers.at_once(url, [second], count, n=16), 1)


def idle_chats(setup):
    count = setup.size(96, 4)
    with setup.load() as crowded, setup.load() as alone:
        chats = [crowded.chat() for _ in range(15)]
        for number, chat in enumerate(chats):
            chat.send(words(crowded, setup.size(300, 20), 9 * number), max_tokens=1).wait()
        sides = {
            name: lambda n, model=model: count / together(model, [STORIES[n]], count)
            for name, model in (("crowded", crowded), ("alone", alone))
        }
        rates = alternately(setup.size(3, 1), **sides)
    yield faster("one stream with 15 idle chats cached", rates["crowded"], "alone", rates["alone"], 0.9)


def starting(setup):
    def python(*words):
        return lambda _: seconds(lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True))

    path, threads, context = str(setup.path), setup.threads, setup.context
    ours = f"import unspool; unspool.load({path!r}, context={context}, threads={threads}).generate('Once', max_tokens=1).text"
    theirs = f"from llama_cpp import Llama; Llama({path!r}, n_ctx={context}, n_threads={threads}, verbose=False)('Once', max_tokens=1)"
    times = alternately(
        setup.size(5, 1),
        help=python("-m", "unspool", "--help"),
        numpy=python("-c", "import numpy"),
        ours=python("-c", ours),
        theirs=python("-c", theirs),
    )
    share = times["help"] / times["numpy"]
    yield row(
        "`unspool --help`",
        duration(times["help"]),
        f"Python with NumPy: {duration(times['numpy'])}",
        f"{share:.2f} of it",
        "under 4",
        share < 4,
    )
    yield sooner("first token in a new process", times["ours"], "`Llama`", times["theirs"], 1)


ALL = [one_stream, many_streams, idle_chats, starting]
