import json

import pytest

from tests.support.checkpoints import REAL_MODEL, oracle_logprobs

QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Paris", "a large potato", "Berlin"], "answer": 0},
    {"question": "One, two, three,", "choices": ["nine", "four, five", "purple"], "answer": 1},
    {"question": "Q: What do bees make?\nA:", "choices": ["Steel.", "Bees make honey."], "answer": 1},
    {"question": "In Japanese, Tokyo is written", "choices": ["東京", "crème brûlée 🍮"], "answer": 0},
    {"question": "The sun rises in the east. " * 20 + "The sun rises in the", "choices": ["east", "sea"], "answer": 0},
]


@pytest.fixture(scope="module")
def samples(run_client, real_server, real_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lm_eval")
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "local_questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "task.yaml").write_text(json.dumps(task))
    options = {
        "model": "local-completions",
        "model_args": f"model={REAL_MODEL},base_url={real_server.url}/v1/completions,tokenizer={real_model}",
        "tasks": folder / "task.yaml",
        "batch_size": 4,
        "output_path": folder / "results",
    }
    run_client("-m", "lm_eval", "run", "--log_samples", *(f"--{name}={value}" for name, value in options.items()))
    (file,) = folder.glob("results/*/samples_*.jsonl")
    return sorted(map(json.loads, file.read_text().splitlines()), key=lambda sample: sample["doc_id"])


def test_log_likelihoods_match_transformers(samples, oracle):
    model, tokenizer = oracle
    greedy_flags = set()
    for question, sample in zip(QUESTIONS, samples, strict=True):
        start = len(tokenizer.encode(question["question"]))
        for choice, (likelihood, greedy) in zip(question["choices"], sample["filtered_resps"], strict=True):
            tokens = tokenizer.encode(f"{question['question']} {choice}")
            rows, targets = oracle_logprobs(model, tokens)[start - 1 : -1], tokens[start:]
            assert float(likelihood) == pytest.approx(rows[range(len(targets)), targets].sum(), abs=1e-3)
            assert greedy == str(rows.argmax(-1).tolist() == targets)
            greedy_flags.add(greedy)
    assert greedy_flags == {"True", "False"}
