import csv
import json
import os
import signal
import statistics
import subprocess
import sys
import zlib
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest

import unspool
from tests.server.support import hosted, until
from tests.support.fake import fake_model, saying
from unspool.sampling import Sampler, Stage, param
from unspool.sampling.stage import STAGES
from unspool.tuning import tune
from unspool.tuning.cases import read_cases
from unspool.tuning.evaluation.endpoint import EndpointGenerator
from unspool.tuning.intervals import bootstrap

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:It takes 8 held-out cases")]

CASES = [{"prompt": f"case {number}"} for number in range(6)]
QUICK = {"progress": False, "min_diversity": 0, "max_tokens": 6, "only": ["temperature", "top_k"], "trials": 10}


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("unspool.tuning.run.write_report", lambda result: None)


def noise(text, case):
    return zlib.crc32(text.encode()) / 2**32


@pytest.fixture
def dial():
    """A user's stage that writes its own two settings as the reply, so the best setting is known."""

    @dataclass(frozen=True)
    class Dial(Stage):
        x: float = param(0.0, option="dial_x", low=0, high=1, off=0, search=(0, 1))
        y: float = param(0.0, option="dial_y", low=0, high=1, off=0, search=(0, 1))

        def apply(self, candidates, step):
            return candidates.keep(candidates.ids == ord(f"{self.x:.3f} {self.y:.3f}"[step.position]))

    def closeness(text, case):
        return -float(np.hypot(*(np.array(text.split(), float) - [0.3, 0.8]))) if text[0].isdigit() else -1

    yield closeness
    del STAGES["Dial"]


def test_bayes_and_genetic_beat_random(tmp_path, dial, no_report):
    model, best = fake_model(), {}
    for search in ("bayes", "genetic", "random"):
        asked = QUICK | {
            "only": ["dial_x", "dial_y"],
            "max_tokens": 11,
            "trials": 96,
            "check_seeds": 8,
            "storage": "sqlite:///:memory:",
        }
        results = [
            tune(CASES[:1], tmp_path / f"{search}{seed}", model=model, metric=dial, search=search, seed=seed, **asked)
            for seed in range(3)
        ]
        best[search] = statistics.mean(result.check.winner.score.mean for result in results)
        assert all(result.verdict == "gain" for result in results)
    assert best["bayes"] > best["random"] and best["genetic"] > best["random"]


def test_a_users_stage_is_searched_unasked_and_its_preset_loads(tmp_path, dial, no_report):
    result = tune(CASES[:1], tmp_path, model=fake_model(), metric=dial, **QUICK | {"only": None, "max_tokens": 11})
    assert len(result.space) == 12 and result.space["repeat_last_n"].high == 64
    assert Sampler.load(tmp_path / "best.toml") == result.best and "dial_x" not in result.check.irrelevant


@pytest.mark.parametrize("seed", range(4))
def test_on_pure_noise_the_verdict_is_no_gain(tmp_path, seed, no_report):
    cases = [{"prompt": f"case {number}"} for number in range(12)]
    result = tune(cases, tmp_path, model=fake_model(), metric=noise, seed=seed, **QUICK | {"trials": 30})
    assert result.verdict == "no gain" and result.summary()[0].startswith("No gain")
    assert result.check.winner.in_search > result.check.winner.score.mean and result.held_out == 8
    assert any(trial.state == "pruned" for trial in result.trials)


def test_intervals_cover_the_truth_and_notice_a_real_difference():
    chance = np.random.default_rng(0)
    intervals = [
        bootstrap({(case, seed): chance.normal() for case in range(4) for seed in range(8)}) for _ in range(200)
    ]
    assert sum(low < 0 < high for _, low, high in intervals) >= 188 and sum(low > -1 for _, low, _ in intervals) >= 190


def test_with_top_k_at_1_temperature_has_no_best_value(tmp_path, no_report):
    result = tune(CASES, tmp_path, model=fake_model(), metric=noise, top_k=1, **QUICK)
    assert (
        list(result.space) == result.check.irrelevant == ["temperature"]
        and "no best value: temperature" in result.summary()[3]
    )


def test_the_floor_keeps_greedy_from_winning(tmp_path, no_report):
    model = fake_model()
    greedy = model.generate("case 0", temperature=0, max_tokens=30).text

    def like_greedy(text, case):
        return len(os.path.commonprefix([text, greedy])) / 30  # noqa: RUF071

    asked = QUICK | {"metric": like_greedy, "model": model, "trials": 30, "max_tokens": 30}
    free, floored = (
        tune(CASES[:1], tmp_path / str(floor), **asked | {"min_diversity": floor}).check for floor in (0, 0.3)
    )
    assert (
        free.winner.score.mean == 1
        and floored.winner.outcome.means()["diversity"] > 0.3
        and not floored.contenders[-1].allowed
    )


def test_trials_share_evaluations_and_equal_outputs_are_scored_once(tmp_path, no_report):
    model, scored = fake_model(context=256), []
    result = tune(
        [{"prompt": "p" * 200}],
        tmp_path,
        model=model,
        metric=lambda text, case: scored.append(text) or 1,
        top_k=1,
        **QUICK | {"trials": 16},
    )
    assert len(result.trials) == 16 and len(scored) == 1 and model.stats().evaluated < 200 + 5 * 6


def test_several_objectives_give_a_front_and_output_stays_text(tmp_path):
    def contrary(text, case):
        return -noise(text, case) + noise(text[1:], case) / 2

    model = fake_model(saying("=1+1 <script>alert(1)</script>"), context=128)
    tune(
        [{"messages": [{"role": "user", "content": "<b>"}]}],
        tmp_path / "a",
        model=model,
        metric=noise,
        **QUICK | {"max_tokens": 40, "trials": 2},
    )
    page = (tmp_path / "a/report.html").read_text()
    assert (
        "&lt;script&gt;" in page
        and "<script" not in page
        and "<b>" not in page
        and "http" not in page.replace("http-equiv", "")
    )
    assert next(csv.DictReader((tmp_path / "a/trials.csv").open()))["sample"].startswith("'=1+1")
    result = tune(CASES, tmp_path / "b", model=fake_model(), metric=[noise, contrary, "diversity"], **QUICK)
    points = [[trial.scores[name] for name in result.goal.names] for trial in result.trials]
    unbeaten = [p for p in points if not any(q != p and all(a >= b for a, b in zip(q, p, strict=True)) for q in points)]
    assert len(result.front) == len(unbeaten) > 1 and "Pareto front" in (tmp_path / "b/report.html").read_text()


def test_a_metric_that_raises_fails_only_its_trial(tmp_path, no_report):
    def fussy(text, case):
        return 1 / (noise(text, case) > 0.3)

    result = tune(CASES[:1], tmp_path / "a", model=fake_model(), metric=fussy, **QUICK | {"trials": 20})
    assert {trial.state for trial in result.trials} == {
        "complete",
        "failed",
    } and "ZeroDivisionError" in result.summary()[-1]
    with pytest.raises(unspool.InputError, match=r"Every trial failed.*returned nan"):
        tune(CASES, tmp_path / "b", model=fake_model(), metric=lambda *_: float("nan"), **QUICK)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"cases": CASES[:2]}, "cases"),
        ({"metric": "non-repetition"}, "metrics"),
        ({"max_tokens": 7}, "options"),
        ({"context": 32}, "model"),
    ],
)
def test_a_changed_experiment_is_never_mixed_in(tmp_path, change, said, no_report):
    def run(cases=CASES, context=64, **more):
        return tune(cases, tmp_path, model=fake_model(context=context), **{"metric": noise, **QUICK, **more})

    first = run()
    with pytest.raises(unspool.InputError, match=f"other {said}"):
        run(**change)
    assert run(trials=12).trials[:10] == first.trials


@pytest.mark.parametrize("ending", ["SIGKILL", "SIGINT"])
def test_the_same_command_resumes(tmp_path, tiny_gguf, ending):
    metric = f"import os, time\nn = []\ndef length(text, case):\n    n.append(1)\n    if len(n) > 8 and os.environ.get('HANG'):\n        open({str(tmp_path / 'hung')!r}, 'w')\n        time.sleep(99)\n    return len(text)\n"
    (tmp_path / "mine.py").write_text(metric)
    (tmp_path / "cases.csv").write_text("prompt\nhello\n")
    command = [
        sys.executable,
        "-m",
        "unspool",
        "tune",
        tmp_path / "cases.csv",
        "--out",
        tmp_path / "out é",
        "-m",
        tiny_gguf,
        "--metric",
        f"{tmp_path}/mine.py:length",
    ]
    command += [
        "--trials",
        "24",
        "--max-tokens",
        "9",
        "--min-diversity",
        "0",
        "--only",
        "temperature",
        "--range",
        "temperature=0,5:3",
    ]
    with subprocess.Popen(command, env={**os.environ, "HANG": "1"}, stderr=subprocess.PIPE) as child:
        until((tmp_path / "hung").exists)
        child.send_signal(getattr(signal, ending))
        assert b"Traceback" not in child.stderr.read()
    subprocess.run(command, check=True)
    numbers = [int(row["trial"]) for row in csv.DictReader((tmp_path / "out é/trials.csv").open())]
    assert len(numbers) == 24 and numbers[:8] == list(range(8))


def test_an_endpoint(tmp_path, no_report):
    with fake_model() as model, hosted(model) as url:
        remote = tune(CASES, tmp_path / "remote", endpoint=url, metric=noise, search="random", **QUICK)
        local = tune(CASES, tmp_path / "local", model=model, metric=noise, search="random", **QUICK)
    assert remote.trials == local.trials and remote.summary() == local.summary()


def test_an_endpoint_is_retried_and_then_given_up(tmp_path, monkeypatch, no_report):
    monkeypatch.setattr(EndpointGenerator, "FIRST_PAUSE", 0.001)
    troubles = [503, 429, "hang"]

    class Flaky(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            status = troubles.pop() if troubles else 200
            if status == "hang":
                return self.rfile.read(1)
            self.send_response(status)
            self.end_headers()
            return self.wfile.write(b'{"choices": [{"text": "a"}]}')

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        asked = QUICK | {
            "endpoint": f"http://127.0.0.1:{server.server_port}/v1",
            "metric": noise,
            "timeout": 1,
            "check_seeds": 2,
        }
        assert len(tune(CASES[:1], tmp_path, **asked).trials) == 10 and not troubles
        troubles += [500] * 999
        with pytest.raises(unspool.BackendError, match=r"HTTP 500.*same command"):
            tune(CASES[:1], tmp_path, **asked | {"trials": 12})
        server.shutdown()


CLEAN = [{"prompt": 'Ann: "Hi", é\nBo:', "reference": ["a; b", "c"]}, {"prompt": "two", "reference": ["d"]}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", "\n\n".join(map(json.dumps, CLEAN))),
        ("a.json", json.dumps(CLEAN, indent=2).replace('"prompt"', '"Prompt"')),
        ("a.json", json.dumps({"cases": CLEAN})),
        ("a.csv", 'prompt,reference,reference\n"Ann: ""Hi"", é\nBo:",a; b,c\ntwo,d\n'),
        ("a b.csv", 'My cases;;\n\n PROMPT;Reference 1;Reference 2\n"Ann: ""Hi"", é\nBo:";"a; b";c\n;;\ntwo;d;\n'),
        ("a.tsv", 'id\tprompt\treference\treference_2\n1\t"Ann: ""Hi"", é\nBo:"\ta; b\tc\n2\ttwo\td\t\n'),
    ],
    ids=lambda value: value[:7],
)
def test_files_as_people_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert read_cases(tmp_path / name) == read_cases(CLEAN)


@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        ('{"prompt": "a"}\n\n{"prompt": ', {}, "line 3"),
        ('[\n{"prompt": "a"},\n{"text": "b"}]', {}, "line 3: a case needs"),
        ("prompt,reference\na,b\nc,d,e\n", {}, "line 3 has more cells"),
        ("text\na\n", {}, "no header"),
        ("prompt\na\n", {"metric": "chrf"}, "no reference"),
        ("prompt\na\n", {"metric": "bertscor"}, "Did you mean"),
        ("prompt\na\n", {"ranges": {"top_p": (0.5, 2)}}, "from 0 to 1"),
        ("prompt\na\n", {"scorer": "/some/folder"}, "--scorer-layer"),
    ],
)
def test_bad_input_is_reported_before_any_model_loads(tmp_path, text, options, said):
    (tmp_path / "cases").write_text(text)
    with pytest.raises(unspool.InputError, match=said):
        tune(tmp_path / "cases", tmp_path / "out", model="no-such-model.gguf", **options)
