"""The prefix cache and a pool under pressure, as clients see them."""

import random
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.server.harness import COMPLETIONS, PATIENCE_S, ScriptedServer, error_of, wait_until


def test_usage_and_metrics_report_a_hit(server):
    messages = [{"role": "user", "content": "Nobody else asks this. " * 9}]
    before = server.metrics()
    cold, warm = (server.chat(messages, max_tokens=8, temperature=0) for _ in range(2))
    cached = warm.usage.prompt_tokens_details.cached_tokens
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    assert cached == (warm.usage.prompt_tokens - 1) // 32 * 32 > 0
    assert warm.choices[0].message == cold.choices[0].message

    def growth(name):
        return server.metrics()[f"pagefit_{name}"] - before[f"pagefit_{name}"]

    wait_until(lambda: growth("prompt_tokens_cached_total") == cached)
    assert growth("prefix_cache_hits_total") == 1
    assert server.metrics()["pagefit_kv_pages_cached"] >= cached // 32


def mixed_request(seed):
    chance = random.Random(seed)
    system = random.Random(seed % 4).choices(range(256), k=40 * (seed % 4))
    return {
        "prompt": system + chance.choices(range(256), k=chance.choice([1, 10, 60])),
        "max_tokens": 200 if seed % 20 == 0 else chance.randint(1, 5),
        "temperature": chance.choice([0, 1]),
        "seed": seed,
        "n": 2 if seed % 7 == 0 else 1,
        "ignore_eos": True,
        "logprobs": 0,
    }


def test_200_requests_that_want_ten_pools_are_answered_as_if_alone_or_told_to_retry(tmp_path):
    requests, pool_tokens = [mixed_request(seed) for seed in range(200)], 320
    assert sum(len(r["prompt"]) + r["max_tokens"] for r in requests) > 10 * pool_tokens

    def tokens(response):
        return [choice["logprobs"]["tokens"] for choice in response.json()["choices"]]

    limits = ("--kv-cache-tokens", pool_tokens, "--decode-concurrency", 16, "--max-queue", 100)
    with ScriptedServer(tmp_path, *limits) as server, ThreadPoolExecutor(200) as threads:
        server.ready().direct(pause_at=1)
        url = server.http.base_url.join(COMPLETIONS)
        with httpx.Client(limits=httpx.Limits(), timeout=PATIENCE_S, trust_env=False) as http:
            futures = [threads.submit(http.post, url, json=request) for request in requests]
            wait_until(lambda: server.log.count("accepted") + sum(f.done() for f in futures) >= 200)
            server.resume()
            responses = [future.result() for future in futures]
        assert server.metrics()["pagefit_requests_set_aside_total"] > 0
        wait_until(server.is_idle)

    refused = [response for response in responses if response.status_code != 200]
    assert 0 < len(refused) < 120
    assert all(error_of(response, 429) and response.headers["retry-after"] for response in refused)
    with ScriptedServer(tmp_path, "--no-prefix-cache") as alone:
        alone.ready()
        for request, response in zip(requests, responses, strict=True):
            if response.status_code == 200:
                assert tokens(response) == tokens(alone.post(COMPLETIONS, **request))
