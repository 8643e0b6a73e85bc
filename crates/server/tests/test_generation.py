"""Both kinds of completion, against the command line and against each other."""

import json
import math

import pytest
from harness import CHAT, COMPLETIONS, HELLO, events, missing, redpoll
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

NO_END = {"ignore_eos": True}
LETTERS = {str(byte): 50 for byte in b"abcdefghijklmnopqrstuvwxyz"}


def run(server, *args):
    result = redpoll("run", server.model, "--json", "--threads=1", *args)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def text_of(response):
    return response.choices[0].message.content


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": 1.5, "top_k": 7, "top_p": 1},
        {"temperature": 2, "top_p": 0.6, "top_k": 0},
        {"temperature": 2, "top_p": 1, "min_p": 0.3},
        {"temperature": 2, "top_p": 1, "typical_p": 0.4},
        {"temperature": 0, "repeat_penalty": 0.3, "repeat_window": 3},
        {"temperature": 0, "presence_penalty": -2},
        {"temperature": 0, "frequency_penalty": -2, "penalty_decay": 0.1},
        {"temperature": 0, "cfg_scale": 4, "negative_prompt": "Goodbye"},
    ],
    ids=" ".join,
)
def test_each_option_does_what_it_does_on_the_command_line(either, fields):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in fields.items()]
    expected = run(either, "Hello", "--system=Be brief", "-n24", "--seed=1", *flags)
    messages = [{"role": "developer", "content": "Be brief"}, *HELLO]
    reply = either.chat(messages, fields, max_tokens=24, logprobs=True)
    choice = reply.choices[0]
    assert [token.id for token in choice.logprobs.content] == expected["tokens"]
    assert choice.message.content == expected["text"]
    assert choice.finish_reason == expected["finish_reason"]
    assert reply.usage.prompt_tokens == expected["prompt_tokens"]
    assert reply.usage.completion_tokens == len(expected["tokens"])


def test_log_probabilities_are_those_of_the_command_line(world):
    expected = run(world, "Hello", "--raw", "-n6", "--seed=1", "--logprobs=3")
    choice = world.complete(max_tokens=6, logprobs=3).choices[0]
    assert choice.text == expected["text"]
    table = choice.logprobs
    rows = zip(table.token_logprobs, table.top_logprobs, expected["logprobs"], strict=True)
    for logprob, top, wanted in rows:
        assert logprob == pytest.approx(wanted["logprob"])
        best = [entry["logprob"] for entry in wanted["top"]]
        assert list(top.values())[:3] == pytest.approx(best)
        assert logprob in top.values()


def test_responses_have_the_shapes_that_the_openai_package_declares(rwkv):
    common = {"max_tokens": 4, "n": 2, **NO_END}
    chat = {"messages": HELLO, "logprobs": True, "top_logprobs": 2, **common}
    reply = ChatCompletion.model_validate(rwkv.call(CHAT, chat).json)
    assert reply.model == "rwkv7.bin"
    assert len(reply.choices[1].logprobs.content[3].top_logprobs) == 2
    plain = {"prompt": "a", "logprobs": 2, **common}
    Completion.model_validate(rwkv.call(COMPLETIONS, plain).json)

    usage = {"stream": True, "stream_options": {"include_usage": True}}
    response = rwkv.call(CHAT, {**chat, **usage})
    assert response.headers["Content-Type"] == "text/event-stream"
    chunks = [ChatCompletionChunk.model_validate(e) for e in events(response.data)]
    assert len({chunk.id for chunk in chunks} | {reply.id}) == 2
    assert [bool(chunk.usage) for chunk in chunks] == [False] * 10 + [True]
    assert chunks[-1].choices == []
    assert all("usage" not in e for e in events(rwkv.call(CHAT, {**chat, "stream": True}).data))


def test_a_chat_stream_adds_up_to_the_whole_reply(either):
    fields = {"n": 3, "max_tokens": 40, "temperature": 1.5, "seed": 5, "top_p": 1}
    fields |= {"logprobs": True, "top_logprobs": 2, "extra_body": NO_END}
    whole = either.client.chat.completions.create(model="m", messages=HELLO, **fields)
    with either.client.chat.completions.stream(
        model="m", messages=HELLO, stream_options={"include_usage": True}, **fields
    ) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    assert len({choice.message.content for choice in whole.choices}) == 3
    for a, b in zip(whole.choices, streamed.choices, strict=True):
        assert (a.index, a.finish_reason) == (b.index, b.finish_reason)
        assert (a.message.role, a.message.content) == (b.message.role, b.message.content)
        assert a.logprobs.content == b.logprobs.content
    assert whole.usage.completion_tokens == streamed.usage.completion_tokens == 120
    assert whole.usage.total_tokens == 120 + either.chat().usage.prompt_tokens


def test_a_completion_stream_adds_up_too(either):
    fields = {"prompt": ["één", "two"], "n": 2, "echo": True, "logprobs": 1}
    chunks = [chunk.choices[0] for chunk in either.complete(stream=True, **fields)]
    for choice in either.complete(**fields).choices:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.text for chunk in own) == choice.text
        assert [c.finish_reason for c in own if c.finish_reason] == [choice.finish_reason]
        for column, values in choice.logprobs:
            assert [v for c in own for v in getattr(c.logprobs, column)] == values


def test_unicode_line_ends_do_not_split_events(rwkv):
    body = {"prompt": "a\u2028b\u0085c\u2029", "echo": True, "max_tokens": 0, "stream": True}
    lines = rwkv.call(COMPLETIONS, body).data.decode().splitlines()
    assert json.loads(lines[0].removeprefix("data: "))["choices"][0]["text"] == body["prompt"]


def test_prompts_may_be_tokens_and_may_be_batched(rwkv):
    texts = ["one", "three"]
    alone = [rwkv.complete(text, n=2).choices for text in texts]
    expected = [choice.text for choices in alone for choice in choices]
    assert rwkv.complete(list(b"one")).choices[0].text == expected[0]
    for prompts in texts, [list(text.encode()) for text in texts]:
        reply = rwkv.complete(prompts, n=2)
        assert [(c.index, c.text) for c in reply.choices] == list(enumerate(expected))
        assert reply.usage.prompt_tokens == 8


def test_content_may_be_a_list_of_parts(either):
    def reply(content):
        return either.chat([{"role": "user", "content": content}], logprobs=True).choices

    parts = [{"type": "text", "text": text} for text in ("one", "two")]
    assert reply(parts) == reply("one\ntwo") != reply("one")


@pytest.mark.parametrize("stream", [False, True])
def test_stop_strings_and_tokens(rwkv, stream):
    def complete(**fields):
        reply = rwkv.complete(max_tokens=30, logit_bias=LETTERS, stream=stream, **fields)
        choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
        return "".join(choice.text for choice in choices), choices[-1].finish_reason

    text, reason = complete()
    assert (len(text), reason) == (30, "length") and text.isalpha()
    stop = text[10:13]
    for given in stop, ["never", stop]:
        assert complete(stop=given) == (text[: text.index(stop)], "stop")
    by_id = {"stop_token_ids": [ord(text[5])]}
    assert complete(extra=by_id) == (text[: text.index(text[5])], "stop")


def test_seeds(rwkv):
    def sample(seed):
        return text_of(rwkv.chat(seed=seed, temperature=3, top_p=1, extra=NO_END))

    seeds = [0, 1, -2, 2**63 - 1]
    assert [sample(seed) for seed in seeds] == [sample(seed) for seed in seeds]
    assert len({sample(seed) for seed in [*seeds, None, None, -1, -1]}) == 8


def test_ignore_eos_gives_every_token_asked_for(llama):
    eager = {"logit_bias": {"257": 100}, "logprobs": 0}
    ended = llama.complete(**eager).choices[0]
    assert (ended.text, ended.finish_reason) == ("", "stop")
    # lm-evaluation-harness drops the last entry, whatever the token was.
    assert ended.logprobs.tokens == ["<|im_end|>"]
    assert llama.complete(extra=NO_END, **eager).usage.completion_tokens == 12


def test_a_full_context_ends_the_text(llama):
    reply = llama.complete([65] * 2044, extra=NO_END, max_tokens=100)
    assert reply.choices[0].finish_reason == "length"
    assert 4 <= reply.usage.completion_tokens <= 5


def test_echo_scores_a_prompt_as_generating_it_did(either):
    """The request and the arithmetic are those of lm-evaluation-harness."""
    context = list(b"The capital")
    greedy = {"temperature": 0, "logprobs": 1}
    written = either.complete(context, max_tokens=5, **greedy).choices[0].logprobs
    tokens = [
        int(token.removeprefix("bytes:\\x"), 16) if len(token) > 1 else ord(token) for token in written.tokens
    ]
    other = [*tokens[:-1], tokens[-1] ^ 1]
    scored = either.complete(
        [context + tokens, context + other], max_tokens=1, echo=True, seed=1234, **greedy
    )
    same, changed = (choice.logprobs for choice in scored.choices)
    span = slice(len(context), -1)
    assert same.token_logprobs[span] == written.token_logprobs
    assert same.token_logprobs[0] is None and same.top_logprobs[0] is None

    def are_greedy(table):
        rows = zip(table.token_logprobs[span], table.top_logprobs[span], strict=True)
        return [logprob == max(top.values()) for logprob, top in rows]

    assert are_greedy(same) == [True] * 5
    assert are_greedy(changed) == [True] * 4 + [False]


def test_the_scores_of_every_next_token_sum_to_one(rwkv):
    total = 0
    for first in 0, 128:
        prompts = [[72, 105, token] for token in range(first, first + 128)]
        reply = rwkv.complete(prompts, max_tokens=0, echo=True, logprobs=0)
        assert reply.usage.completion_tokens == 0
        total += sum(math.exp(c.logprobs.token_logprobs[2]) for c in reply.choices)
    assert total == pytest.approx(1, abs=1e-4)


def test_offsets_point_at_the_tokens(world, llama):
    for server, prompt in (world, "Déjà vu 好。 and so"), (llama, "<|im_start|>a b"):
        fields = {"logit_bias": {"100": 100}, "max_tokens": 3, "logprobs": 0}
        choice = server.complete(prompt, echo=True, **fields).choices[0]
        assert choice.text.startswith(prompt)
        table = choice.logprobs
        assert "".join(table.tokens) == choice.text
        for token, offset in zip(table.tokens, table.text_offset, strict=True):
            assert choice.text[offset:].startswith(token)
        plain = server.complete(prompt, **fields).choices[0].logprobs
        assert plain.text_offset == table.text_offset[-3:]


def test_reasoning_arrives_apart(rwkv):
    expected = run(rwkv, "Hello", "-n40", "--seed=1", "--thinking-budget=9")
    assert expected["reasoning"] and expected["text"]
    fields = {"extra": {"thinking_budget": 9}, "max_tokens": 40}
    message = rwkv.chat(**fields).choices[0].message
    assert message.reasoning_content == expected["reasoning"]
    assert message.content == expected["text"]
    deltas = [c.choices[0].delta.to_dict() for c in rwkv.chat(stream=True, **fields)]
    assert "".join(d.get("reasoning_content", "") for d in deltas) == expected["reasoning"]
    assert "".join(d.get("content", "") for d in deltas) == expected["text"]


def test_other_servers_names_for_options(rwkv):
    def reply(**extra):
        extra |= NO_END
        return rwkv.chat(extra=extra, max_tokens=extra.get("max_completion_tokens", 150)).choices

    on, off = reply(thinking=True), reply(thinking=False)
    assert on != off
    assert reply(reasoning_effort="high") == on
    assert reply(reasoning_effort="none") == off
    assert reply(reasoning_effort="minimal") == reply(thinking_budget=128) != on
    assert reply(chat_template_kwargs={"enable_thinking": False}) == off
    assert reply(repetition_penalty=9) == reply(repeat_penalty=9) != reply()
    narrow = reply(repeat_penalty=9, repeat_window=2)
    assert reply(repeat_penalty=9, repeat_last_n=2) == narrow != reply(repeat_penalty=9)
    assert reply(repeat_penalty=9, repeat_last_n=-1) == reply(repeat_penalty=9, repeat_window=999)
    assert reply(top_p=1, top_k=-1) == reply(top_p=1, top_k=0) != reply(top_p=1, top_k=2)
    short = rwkv.chat(max_tokens=None, max_completion_tokens=3, extra=NO_END)
    assert short.usage.completion_tokens == 3


def test_what_real_clients_add_changes_nothing(rwkv):
    expected = rwkv.chat()
    nulls = dict.fromkeys(["stop", "n", "tools", "logit_bias", "audio", "stream", "top_p"])
    harmless = {"user": "u", "store": False, "metadata": {"a": "b"}, "keep_alive": "5m"}
    neutral = {"modalities": ["text"], "tools": [], "logprobs": False, "top_logprobs": 0}
    neutral |= {"response_format": {"type": "text"}, "max_tokens": 12.0, "stop": []}
    for extra in nulls, harmless, neutral:
        assert rwkv.chat(model="gpt-4o", extra=extra).choices == expected.choices
    # LangChain's defaults.
    assert rwkv.complete(["a"], n=2, best_of=1, logit_bias={}, suffix="").choices
    echoed = expected.choices[0].message.model_dump()
    assert rwkv.chat([*HELLO, echoed, *HELLO]).choices
    body = json.dumps({"messages": HELLO, "max_tokens": 12, "seed": 1}, indent=1)
    as_saved_on_windows = body.replace("\n", "\r\n").encode("utf-8-sig")
    reply = rwkv.call(CHAT, as_saved_on_windows).json
    assert reply["choices"][0]["message"]["content"] == text_of(expected)


def test_minus_one_is_no_limit(llama):
    reply = llama.complete(max_tokens=-1, extra=NO_END)
    assert reply.usage.total_tokens >= 2048


def reads_as(server, text, messages, **extra):
    """Whether a chat's prompt is this text."""
    chat = server.chat(messages, extra, max_tokens=1, temperature=0, logprobs=True)
    raw = server.complete(text, max_tokens=1, temperature=0, logprobs=0)
    got = chat.usage.prompt_tokens, [chat.choices[0].logprobs.content[0].logprob]
    return got == (raw.usage.prompt_tokens, raw.choices[0].logprobs.token_logprobs)


def test_what_the_model_reads(llama):
    def chatml(question, start=""):
        return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{start}"

    part = {"type": "text", "text": "Hello", "id": "p1", "prompt_cache_breakpoint": {"mode": "explicit"}}
    assert reads_as(llama, chatml("Hello"), [{"role": "user", "content": [part], "id": "m1", "timestamp": 1}])
    assert reads_as(llama, chatml(""), [{"role": "user", "content": ""}])
    begun = [*HELLO, {"role": "assistant", "content": "Good"}]
    assert reads_as(
        llama, chatml("Hello", "Good"), begun, continue_final_message=True, add_generation_prompt=False
    )
    assert not reads_as(llama, chatml("Hello", "Good"), begun)


def test_a_template_from_a_flag_and_its_variables(serve, tmp_path):
    (tmp_path / "own.jinja").write_text("{{ day | default('Monday') }}: {{ messages[-1].content }}")
    server = serve("--chat-template", tmp_path / "own.jinja", model="llama")
    assert reads_as(server, "Monday: Hello", HELLO)
    assert reads_as(server, "Friday: Hello", HELLO, chat_template_kwargs={"day": "Friday"})


def test_tokenize_and_detokenize(llama):
    text = "<|im_start|>é"
    reply = llama.call("/tokenize", {"content": text}).json
    assert reply == {"tokens": [256, 195, 169], "count": 3, "max_model_len": 2048}
    assert llama.call("/tokenize", {"prompt": text, "parse_special": False}).json["tokens"] == list(
        text.encode()
    )
    pieces = llama.call("/tokenize", {"content": "a<|im_end|>", "with_pieces": True}).json["tokens"]
    assert pieces == [{"id": 97, "piece": "a"}, {"id": 257, "piece": "<|im_end|>"}]
    assert llama.call("/tokenize", {"content": "a" * 3000}).json["count"] == 3000
    assert llama.call("/detokenize", {"tokens": [195, 169]}).json == {"content": "é", "prompt": "é"}
    assert llama.call("/detokenize", {"tokens": [1, 258]}).json["error"]["param"] == "tokens[1]"


def test_a_named_state(rwkv, tuned_state):
    def tokens(**fields):
        choice = rwkv.chat(logprobs=True, **fields).choices[0]
        return [token.id for token in choice.logprobs.content]

    args = ["Hello", "-n12", "--seed=1"]
    plain = run(rwkv, *args)["tokens"]
    tuned = run(rwkv, *args, f"--state={tuned_state}")["tokens"]
    assert plain != tuned
    # In turn, so that the cache could mix them up.
    for _ in range(2):
        assert tokens() == plain
        assert tokens(extra={"state": "poet"}) == tokens(model="poet") == tuned


def test_usage_counts_the_cache_and_timings_come_with_it(either):
    messages = [{"role": "system", "content": "Counted. " * 20}, *HELLO]
    first = either.chat(messages, NO_END, n=2)
    follow_up = [*messages, {"role": "assistant", "content": "Yes"}, *HELLO]
    *_, last = either.chat(follow_up, NO_END, stream=True, stream_options={"include_usage": True})
    assert first.usage.prompt_tokens_details.cached_tokens < 20
    cached = last.usage.prompt_tokens_details.cached_tokens
    assert 180 < cached < last.usage.prompt_tokens
    assert last.timings["cache_n"] == cached
    assert last.timings["prompt_n"] == last.usage.prompt_tokens - cached
    timings = first.timings
    assert timings["predicted_n"] == first.usage.completion_tokens == 24
    assert 0 < timings["prompt_ms"] <= timings["first_token_ms"]
    rate = 22e3 / timings["predicted_ms"]
    assert timings["predicted_per_second"] == pytest.approx(rate, rel=0.01)


def test_guesses_are_counted_and_change_nothing(serve):
    def repeat(server):
        reply = server.complete("a" * 50, max_tokens=60, logit_bias={str(ord("a")): 100}, logprobs=1)
        metrics, timings = server.metrics(), reply.timings
        counts = timings["draft_n"], timings["draft_n_accepted"]
        assert (metrics["guesses_made_total"], metrics["guesses_kept_total"]) == counts
        return reply.choices, counts

    guessed, (made, kept) = repeat(serve())
    assert made >= kept > 0
    assert repeat(serve("--speculate=off")) == (guessed, (0, 0))


def test_models(rwkv, llama):
    assert [(m.id, m.parent) for m in rwkv.client.models.list()] == [
        ("rwkv7.bin", None),
        ("poet", "rwkv7.bin"),
    ]
    assert llama.client.models.retrieve("llama").max_model_len == 2048


def test_layers_on_a_gpu(rwkv, serve, tmp_path):
    env = {"REDPOLL_GPU": "software", "XDG_RUNTIME_DIR": str(tmp_path)}
    adapters = json.loads(redpoll("info", rwkv.model, "--json", env=env).stdout)["adapters"]
    if not any(adapter["software"] for adapter in adapters):
        missing("a software GPU")
    servers = rwkv, serve("--gpu-layers=1", env=env)
    assert [server.client.models.list().data[0].gpu_layers for server in servers] == [0, 1]
    cpu, gpu = (s.complete(max_tokens=3, temperature=0, logprobs=0).choices[0].logprobs for s in servers)
    assert gpu.tokens == cpu.tokens
    assert gpu.token_logprobs == pytest.approx(cpu.token_logprobs, abs=1e-4)


def test_a_name_may_have_a_slash(serve):
    server = serve("--name=org/model")
    assert server.client.models.retrieve("org/model").id == server.chat().model == "org/model"
    assert server.call("/v1/models/org/model").status == 200
