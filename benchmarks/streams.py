"""Raw generation: one stream, many, and starting up."""

import subprocess
import sys
from functools import partial

from benchmarks import peers
from benchmarks.common import STORIES, alternately, duration, faster, row, seconds, sooner, words


def together(model, prompts, count, **options):
    return seconds(
        lambda: [r.wait() for r in model.generate_many(prompts, max_tokens=count, ignore_eos=True, **options)]
    )


def beside_llama(setup):
    count = setup.size(64, 4)
    with setup.load() as model, peers.llama(setup, flash_attn=False) as llama:

        def ours(round, **options):
            return seconds(lambda: list(model.generate(STORIES[round], max_tokens=count, ignore_eos=True, **options)))

        times = alternately(
            setup.size(5, 1),
            ours=ours,
            llama=lambda round: seconds(lambda: peers.complete(llama, STORIES[round], count)),
            hooked=lambda round: ours(round + 8, transform=lambda input_ids, next_probs, token: token),
        )
    rates = {name: count / time for name, time in times.items()}
    yield faster("one stream", rates["ours"], "`Llama`", rates["llama"], 1)
    yield faster("one stream with a transform", rates["hooked"], "without", rates["ours"], 0.95)


def one_prompt(setup):
    count = setup.size(64, 4)
    if setup.llama_server:
        with setup.load() as model, peers.llama_server(setup, "-fa", "on", slots=16, each=768) as url:
            complete = partial(peers.stream, url, "completions")
            times = alternately(
                setup.size(3, 1),
                ours=lambda n: together(model, [words(model, 500, 20 * n)] * 16, count),
                theirs=lambda n: peers.at_once(complete, [words(model, 500, 20 * n)], count, n=16),
            )
        yield sooner("16 replies to one 500-token prompt", times["ours"], "llama-server, `n=16`", times["theirs"], 1)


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


ALL = [beside_llama, one_prompt, idle_chats, starting]
