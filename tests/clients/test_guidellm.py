import json

REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 4, 16, 8


def test_guidellm_completes_a_run(run_client, real_server, real_model, tmp_path):
    report = tmp_path / "report.json"
    options = {
        "backend": f"kind=openai_http,target={real_server.url}",  # it finds the model's name by itself
        "tokenizer": f"kind=huggingface_auto,model={real_model}",
        "data": f"kind=synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={OUTPUT_TOKENS}",
        "profile": "kind=concurrent,streams=2",
        "constraint": f"kind=max_requests,count={REQUESTS}",
        "output": f"kind=json,path={report}",
    }
    run_client("-m", "guidellm", "run", "--disable-progress", *(f"--{name}={value}" for name, value in options.items()))

    (benchmark,) = json.loads(report.read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (len(requests["successful"]), requests["errored"], requests["incomplete"]) == (REQUESTS, [], [])
    for request in requests["successful"]:
        assert request["output"]
        assert request["output_tokens"] == OUTPUT_TOKENS
        assert request["prompt_tokens"] > PROMPT_TOKENS  # only the server's count includes the template
        assert request["time_to_first_token_ms"] is not None
