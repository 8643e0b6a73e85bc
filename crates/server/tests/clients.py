"""An agent's loop in each official package, written as its users write it.

Each takes a server, a question, Python functions as tools, and whether to stream. It runs the calls that
the model makes, and returns the answer.
"""

import asyncio
import inspect
import json

import agents
import anthropic
import openai
from harness import PATIENCE

# Traces would go to OpenAI.
agents.set_tracing_disabled(True)

MAX_TURNS = 5


def schema(tool):
    names = list(inspect.signature(tool).parameters)
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}


def described(tool):
    return {"name": tool.__name__, "description": tool.__doc__, "parameters": schema(tool)}


def run(tools, name, arguments):
    return {tool.__name__: tool for tool in tools}[name](**arguments)


def openai_chat(server, question, tools, stream):
    messages = [{"role": "user", "content": question}]
    offered = [{"type": "function", "function": described(tool)} for tool in tools]
    fields = {"model": "any", "messages": messages, "tools": offered, "temperature": 0}
    for _ in range(MAX_TURNS):
        if stream:
            with server.client.chat.completions.stream(**fields) as events:
                message = events.get_final_completion().choices[0].message
        else:
            message = server.client.chat.completions.create(**fields).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = run(tools, call.function.name, json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def openai_responses(server, question, tools, stream, keeps_state=False):
    items = [{"role": "user", "content": question}]
    offered = [{"type": "function", **described(tool)} for tool in tools]
    fields = {"model": "any", "tools": offered, "temperature": 0, "store": keeps_state}
    for _ in range(MAX_TURNS):
        if stream:
            with server.client.responses.stream(input=items, **fields) as events:
                response = events.get_final_response()
        else:
            response = server.client.responses.create(input=items, **fields)
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return response.output_text
        items = [] if keeps_state else items + response.output
        if keeps_state:
            fields["previous_response_id"] = response.id
        for call in calls:
            result = run(tools, call.name, json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})


def openai_responses_by_id(server, question, tools, stream):
    return openai_responses(server, question, tools, stream, keeps_state=True)


def openai_agents(server, question, tools, stream, api=agents.OpenAIResponsesModel):
    async def loop():
        async with openai.AsyncOpenAI(
            base_url=f"{server.url}/v1", api_key="none", timeout=PATIENCE
        ) as client:
            agent = agents.Agent(
                name="Guide",
                model=api("any", client),
                tools=[agents.function_tool(tool) for tool in tools],
                model_settings=agents.ModelSettings(temperature=0),
            )
            if not stream:
                return (await agents.Runner.run(agent, question, max_turns=MAX_TURNS)).final_output
            result = agents.Runner.run_streamed(agent, question, max_turns=MAX_TURNS)
            async for _ in result.stream_events():
                pass
            return result.final_output

    return asyncio.run(loop())


def openai_agents_over_chat(server, question, tools, stream):
    return openai_agents(server, question, tools, stream, agents.OpenAIChatCompletionsModel)


def anthropic_messages(server, question, tools, stream):
    messages = [{"role": "user", "content": question}]
    offered = [
        {"name": tool.__name__, "description": tool.__doc__, "input_schema": schema(tool)} for tool in tools
    ]
    fields = {"model": "any", "messages": messages, "tools": offered, "max_tokens": 200}
    fields["extra_body"] = {"temperature": 0}
    for _ in range(MAX_TURNS):
        if stream:
            with server.anthropic.messages.stream(**fields) as events:
                message = events.get_final_message()
        else:
            message = server.anthropic.messages.create(**fields)
        if message.stop_reason != "tool_use":
            return message.content[0].text
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": run(tools, block.name, block.input)}
            for block in message.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


def anthropic_tool_runner(server, question, tools, stream):
    runner = server.anthropic.beta.messages.tool_runner(
        model="any",
        messages=[{"role": "user", "content": question}],
        tools=[anthropic.beta_tool(tool) for tool in tools],
        max_tokens=200,
        max_iterations=MAX_TURNS,
        stream=stream,
        extra_body={"temperature": 0},
    )
    return runner.until_done().content[0].text


def ollama_chat(server, question, tools, stream):
    messages = [{"role": "user", "content": question}]
    for _ in range(MAX_TURNS):
        reply = server.ollama.chat("any", messages, tools=tools, stream=stream, options={"temperature": 0})
        parts = [part.message for part in (reply if stream else [reply])]
        content = "".join(part.content for part in parts)
        calls = [call for part in parts for call in part.tool_calls or []]
        if not calls:
            return content
        messages.append({"role": "assistant", "content": content, "tool_calls": calls})
        for call in calls:
            result = run(tools, call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_name": call.function.name, "content": result})


LOOPS = [
    openai_chat,
    openai_responses,
    openai_responses_by_id,
    openai_agents,
    openai_agents_over_chat,
    anthropic_messages,
    anthropic_tool_runner,
    ollama_chat,
]
