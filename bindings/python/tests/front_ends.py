"""Each front end, as a function from a model and a list of requests to a list of results.

A request has `options`, and a `prompt` or `messages`. A result is a completion's JSON, or has an `error`.
Where a front end streams tool calls, those in a result are joined from the stream.
"""

import ctypes
import dataclasses
import json
import os
import shutil
import subprocess
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

import redpoll
from support import COMMAND, ROOT, run, skip


def library_path():
    built = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug/deps"
    path = os.environ.get("REDPOLL_LIBRARY") or next(built.glob("libredpoll_c.[sd][oy]*"), None)
    return str(path or skip("libredpoll_c has not been built"))


def flags(options, folder):
    """The options as the command line spells them."""
    result = []
    for name, value in options.items():
        flag = "--" + name.replace("json_schema", "schema").replace("_", "-")
        if name in ("json_schema", "tools", "chat_template"):
            Path(folder, name).write_text(value if isinstance(value, str) else json.dumps(value))
            result += [flag, Path(folder, name)]
        elif name == "role_names":
            result += [f"--{role}-name={text}" for role, text in value.items()]
        elif name == "logit_bias":
            result += [f"{flag}={token}={bias}" for token, bias in value.items()]
        elif isinstance(value, list):
            result += [f"{flag}={item}" for item in value]
        else:
            result.append(f"{flag}={value if isinstance(value, str) else json.dumps(value)}")
    return result


def command_line(model, load, requests):
    def answer(request):
        *system, text = [turn["content"] for turn in request.get("messages", [])] or [request["prompt"]]
        mode = ["--raw"] if "prompt" in request else [f"--system={text}" for text in system]
        with tempfile.TemporaryDirectory() as folder:
            arguments = [text, "--json", *mode, *flags(load | request["options"], folder)]
            done = subprocess.run([COMMAND, "run", model, *arguments], capture_output=True, text=True)
        return json.loads(done.stdout) if done.returncode == 0 else {"error": done.stderr}

    return [answer(request) for request in requests]


def batch_file(model, load, requests):
    def line(request):
        return json.dumps({name: request.get(name) for name in ("prompt", "messages")} | request["options"])

    with tempfile.TemporaryDirectory() as folder:
        command = [COMMAND, "run", model, "--raw", "--batch=-", *flags(load, folder)]
        done = subprocess.run(command, input="\n".join(map(line, requests)), capture_output=True, text=True)
    return [json.loads(row) for row in done.stdout.splitlines()]


def openai_body(request):
    body = {name: request[name] for name in ("prompt", "messages") if name in request} | request["options"]
    for ours, theirs in [("stop_token", "stop_token_ids"), ("template_variables", "chat_template_kwargs")]:
        if ours in body:
            body[theirs] = body.pop(ours)
    if "json_schema" in body:
        schema = {"name": "answer", "schema": body.pop("json_schema")}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    if "messages" in body:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    return body


def from_openai(reply):
    choice, usage = reply["choices"][0], reply["usage"]
    message = choice.get("message") or {"content": choice["text"]}
    return {
        "text": message["content"],
        "reasoning": message.get("reasoning_content"),
        "tool_calls": [call["function"] for call in message.get("tool_calls") or []],
        "finish_reason": choice["finish_reason"],
        "prompt_tokens": usage["prompt_tokens"],
        "token_count": usage["completion_tokens"],
    }


def server(model, load, requests):
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def answer(url, request):
        path = "/v1/completions" if "prompt" in request else "/v1/chat/completions"
        body, headers = json.dumps(openai_body(request)).encode(), {"content-type": "application/json"}
        try:
            with client.open(urllib.request.Request(url + path, body, headers), timeout=60) as reply:
                return from_openai(json.load(reply))
        except urllib.error.HTTPError as refusal:
            return {"error": json.load(refusal)["error"]["message"]}

    with tempfile.TemporaryDirectory() as folder:
        command = [COMMAND, "serve", model, "--port=0", "--quiet", *flags(load, folder)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                url = process.stdout.readline().split()[-1]
                return [answer(url, request) for request in requests]
            finally:
                process.kill()


def python(model, load, requests):
    model = redpoll.Model(model, **load)

    def answer(request):
        method = model.generate if "prompt" in request else model.chat
        calls = []
        try:
            stream = method(request.get("prompt") or request["messages"], stream=True, **request["options"])
            for piece in stream:
                if piece.tool_call:
                    calls.append(dataclasses.asdict(piece.tool_call))
                if piece.tool_arguments:
                    calls[-1]["arguments"] += piece.tool_arguments
        except redpoll.Error as error:
            return {"error": str(error)}
        return dataclasses.asdict(stream.result()) | {"tool_calls": calls}

    return [answer(request) for request in requests]


class CLibrary:
    END, TOOL_CALL, TOOL_ARGUMENTS = 3, 4, 5

    def __init__(self):
        self.library = ctypes.CDLL(library_path())

    def call(self, name, *arguments, returns=ctypes.c_void_p):
        function = getattr(self.library, f"redpoll_{name}")
        function.restype = returns
        return function(*arguments)

    def make(self, name, *arguments):
        """Calls a function whose last argument gets a new object."""
        made = ctypes.c_void_p()
        if error := self.call(name, *arguments, ctypes.byref(made)):
            raise RuntimeError(
                self.call("error_message", ctypes.c_void_p(error), returns=ctypes.c_char_p).decode()
            )
        return made

    def finish(self, stream):
        event, calls = ctypes.c_int32(), []
        while True:
            buffer = self.make("stream_poll", stream, ctypes.byref(event))
            data = self.call("buffer_data", buffer, returns=ctypes.c_char_p).decode()
            self.call("buffer_free", buffer, returns=None)
            if event.value == self.TOOL_CALL:
                calls.append(json.loads(data) | {"arguments": ""})
            elif event.value == self.TOOL_ARGUMENTS:
                calls[-1]["arguments"] += data
            elif event.value == self.END:
                self.call("stream_free", stream, returns=None)
                return json.loads(data) | {"tool_calls": calls}


def c(model, load, requests):
    library = CLibrary()
    model = library.make("model_load", os.fsencode(model), json.dumps(load).encode())

    def answer(request):
        options = json.dumps(request["options"]).encode()
        try:
            if "messages" in request:
                stream = library.make("chat", model, json.dumps(request["messages"]).encode(), options)
            else:
                text = request["prompt"].encode()
                stream = library.make("generate", model, text, ctypes.c_size_t(len(text)), options)
            return library.finish(stream)
        except RuntimeError as error:
            return {"error": str(error)}

    results = [answer(request) for request in requests]
    library.call("model_free", model, returns=None)
    return results


def go(model, load, requests):
    if not shutil.which("go"):
        skip("go is missing")
    # The flags of the module's own examples, whose build of the standard library is then reused.
    command = ["go", "run", "-gcflags=all=-N -l -dwarf=false", "./internal/table"]
    environment = os.environ | {"CGO_ENABLED": "0", "REDPOLL_LIBRARY": library_path()}
    job = json.dumps({"model": str(model), "options": load, "requests": requests})
    return json.loads(run(*command, input=job, cwd=ROOT / "bindings/go", env=environment))
