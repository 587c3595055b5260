"""Other people's clients, unchanged, against the real model: `make test-clients`. `make test` does not run these."""

import json
from pathlib import Path

import pytest

import baton
from tests.slow.clients.environment import run
from tests.support.api import Api

pytestmark = pytest.mark.timeout(1500)

HERE = Path(__file__).parent
QUESTIONS = [
    ("The capital of France is", ["Paris", "a large fish", "Rome", "Zürich"]),
    ("Two plus two equals", ["four", "twenty-two", "5", "purple"]),
    ("Water freezes when it is", ["very cold", "boiling hot", "painted", "asleep 😴"]),
    ("A dog has four", ["legs", "wheels", "wings and a beak", "tails"]),
    ("The sun rises in the east and sets in the west. " * 30 + "So it sets in the", ["west", "east", "sea", "north"]),
]


@pytest.fixture(scope="module")
def cluster(real_model):
    with baton.Cluster(real_model, dtype="float32", served_model_name="m") as started:
        yield started
        Api(started.url).assert_clean()


def test_langchain_uses_tools_and_structured_output(cluster, tmp_path):
    run(tmp_path, "python", HERE / "with_langchain.py", cluster.base_url)


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_guidellm_runs_with_no_errors(cluster, real_model, tmp_path, route):
    options = {
        "backend": f"kind=openai_http,target={cluster.url},model=m,request_format={route}",
        "tokenizer": f"kind=huggingface_auto,model={real_model}",
        "data": "kind=synthetic_text,prompt_tokens=64,output_tokens=16",
        "profile": "kind=concurrent,streams=4",
        "constraint": "kind=max_requests,count=24",
        "output": "kind=json,path=report.json",
    }
    run(tmp_path, "guidellm", "run", "--disable-console", *(f"--{name}={value}" for name, value in options.items()))
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    totals, requests = benchmark["metrics"]["request_totals"], benchmark["requests"]["successful"]
    print(f"guidellm on {route}: {totals}")
    assert (totals["successful"], totals["errored"]) == (24, 0)
    assert {request["output_metrics"]["text_tokens"] for request in requests} == {16}


def test_lm_eval_gives_the_log_likelihoods_of_its_own_back_end(cluster, real_model, tmp_path):
    (tmp_path / "questions.jsonl").write_text("\n".join(json.dumps({"q": q, "options": a}) for q, a in QUESTIONS))
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    (tmp_path / "local.yaml").write_text(
        json.dumps(task | {"doc_to_text": "q", "doc_to_choice": "options", "doc_to_target": 0})
    )
    back_ends = {
        "hf": f"pretrained={real_model},dtype=float32",
        "local-completions": f"model=m,base_url={cluster.base_url}/completions,tokenizer={real_model},max_retries=1",
    }
    scores = []
    for name, arguments in back_ends.items():
        flags = ["--include_path=.", "--tasks=local", "--batch_size=4", "--device=cpu", "--log_samples"]
        run(tmp_path, "lm_eval", f"--model={name}", f"--model_args={arguments}", f"--output_path={name}", *flags)
        samples = map(json.loads, next((tmp_path / name).rglob("samples_*.jsonl")).read_text().splitlines())
        scores.append([(float(score), greedy) for sample in samples for score, greedy in sample["filtered_resps"]])
    worst = max(abs(ours[0] - theirs[0]) for theirs, ours in zip(*scores, strict=True))
    print(f"lm-eval: {len(scores[0])} log-likelihoods, at most {worst:.1e} apart")
    assert worst < 1e-2 and len(scores[0]) == 20 and [each[1] for each in scores[0]] == [each[1] for each in scores[1]]


def test_schemathesis_finds_no_5xx_and_leaves_the_cluster_clean(tiny, tmp_path):
    # Left alone, it would name a model that does not exist in most requests, and get no further than the 404.
    (tmp_path / "hooks.py").write_text(
        "import schemathesis\n"
        "@schemathesis.hook\n"
        "def map_body(context, body):\n"
        "    return {k: v for k, v in body.items() if k != 'model'} if isinstance(body, dict) else body\n"
    )
    (tmp_path / "schemathesis.toml").write_text('hooks = "hooks.py"')
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with baton.Cluster(tiny, max_model_len=256, local_prefill_tokens=0) as cluster:
        flags = [
            f"--checks={checks}",
            "--max-examples=300",
            "--seed=1",
            "--suppress-health-check=all",
            "--continue-on-failure",
        ]
        run(tmp_path, "schemathesis", "run", f"{cluster.url}/openapi.json", *flags)
        api = Api(cluster.url)
        api.assert_clean()
        print(f"schemathesis reached the workers with {api.total('receivers_created')} prompts")
        assert api.total("receivers_created") > 100
