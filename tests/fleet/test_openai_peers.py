"""lm-evaluation-harness and guidellm, unchanged, against the real model.

They bring some sixty packages, so they get a virtual environment of their own, which borrows torch and
transformers from this one.
"""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from tests.support.checkpoints import REAL_MODEL, cache_folder
from tests.support.fleet import MODEL_NAME, running_fleet

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]

PEERS = ["lm-eval[api,hf]==0.4.13", "guidellm==0.8.1"]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
SLOW_POLL = {"GUIDELLM__MP_POLL_INTERVAL": "5"}
"""guidellm flags its shutdown before it queues its last result, and drops that result if a poll
times out in between. No poll times out while requests are shorter than this."""
FACTS = [
    ("The capital of France is", ["Paris", "Rome", "a small dog"], 0),
    ("Water freezes into", ["steam", "ice", "sand"], 1),
    ("Two plus two equals", ["five", "seven", "four"], 2),
    ("The opposite of hot is", ["cold", "warm", "loud"], 0),
    ("Bees make", ["milk", "honey", "paper planes"], 1),
    ("The largest moon of Neptune is", ["Titan", "Io", "Triton"], 2),
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[answer]}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def programs():
    folder = cache_folder() / "peers"
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run([folder / "bin" / "python", "-m", "pip", "install", "-q", *PEERS], check=True)
    return folder / "bin"


@pytest.fixture(scope="module")
def fleet():
    with running_fleet(model=REAL_MODEL, kv_cache_tokens=2048, max_context_tokens=2048) as fleet:
        yield fleet


@pytest.fixture
def model_folder(fleet):
    return Path(hf_hub_download(REAL_MODEL, "model.safetensors")).parent


def run(command, folder):
    environment = os.environ | OFFLINE | SLOW_POLL
    environment |= {"HF_DATASETS_CACHE": str(folder), "OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=folder, env=environment, check=True)


@pytest.mark.parametrize("tokenizer", ["huggingface", "remote"])
def test_the_evaluation_harness_scores_as_it_does_with_transformers(
    programs, fleet, model_folder, tmp_path, tokenizer
):
    rows = [{"text": text, "choices": choices, "answer": answer} for text, choices, answer in FACTS]
    (tmp_path / "facts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, task in TASKS.items():
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "facts.jsonl"}}}
        task = task | data | {"task": name, "test_split": "test", "doc_to_text": "text"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))

    def evaluate(back_end, arguments):
        command = [programs / "lm_eval", "--model", back_end, "--model_args", arguments]
        command += ["--include_path", ".", "--tasks", ",".join(TASKS), "--batch_size", "3"]
        run([*command, "--device", "cpu", "--log_samples", "--output_path", back_end], tmp_path)

        def read(pattern):
            [path] = (tmp_path / back_end).rglob(pattern)
            return path.read_text()

        def answers(task):
            samples = map(json.loads, read(f"samples_{task}_*").splitlines())
            return [answer for sample in samples for answer in sample["filtered_resps"]]

        return json.loads(read("results_*"))["results"], answers("choose"), answers("write")

    endpoint = f"base_url={fleet.url}/v1/completions,tokenizer_backend={tokenizer}"
    own = f",tokenizer={model_folder}" if tokenizer == "huggingface" else ""
    scores, likelihoods, texts = evaluate(
        "local-completions", f"model={MODEL_NAME},{endpoint}{own}"
    )
    true_scores, true_likelihoods, true_texts = evaluate(
        "hf", f"pretrained={model_folder},dtype=float32"
    )
    assert scores["choose"]["acc,none"] > 1 / 3
    assert (scores, texts) == (true_scores, true_texts)
    for (logprob, greedy), (true_logprob, true_greedy) in zip(
        likelihoods, true_likelihoods, strict=True
    ):
        assert (float(logprob), greedy) == (
            pytest.approx(float(true_logprob), abs=1e-3),
            true_greedy,
        )


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_measures_every_request(programs, fleet, model_folder, tmp_path, route):
    options = {
        "--backend": f"kind=openai_http,target={fleet.url},request_format={route}",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": "kind=max_requests,count=6",
        "--data": "kind=synthetic_text,prompt_tokens=24,output_tokens=8",
        "--tokenizer": f"kind=huggingface_auto,model={model_folder}",
    }
    run(
        [programs / "guidellm", "run", *(word for pair in options.items() for word in pair)],
        tmp_path,
    )
    [benchmark] = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    assert benchmark["requests"]["errored"] == []
    assert [request["output_tokens"] for request in benchmark["requests"]["successful"]] == [8] * 6
    fleet.assert_settled()
