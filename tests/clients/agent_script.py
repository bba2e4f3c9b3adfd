"""A script: runs one outside client against a verifier, and prints what happened as JSON.

Its arguments are a function's name here, the API's URL, "stream" or "whole", and an agent's task.
"""

import asyncio
import json
import sys

MODEL, KEY = "model", "key"
SYSTEM = "Use the tools to find facts. Once you have them, answer in plain text, with no call."
# Allowed both calls at once, SmolLM3 guesses the city that it should have waited for.
TASKS = {
    "in turn": (
        "Which city does Ingrid live in, and what is the temperature there now?",
        {"parallel_tool_calls": False},
    ),
    "at once": ("Which city does Ingrid live in, and what is the temperature in Lima now?", {}),
}
called = []


def find_city(person: str) -> str:
    """Gives the city in which a person lives."""
    called.append(["find_city", person])
    return f"{person} lives in Tromsø."


def get_temperature(city: str) -> str:
    """Gives the temperature in a city now."""
    called.append(["get_temperature", city])
    return f"It is -17 degrees Celsius in {city}."


FUNCTIONS = {each.__name__: each for each in (find_city, get_temperature)}
SCHEMAS = {
    name: {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    for name, key in (("find_city", "person"), ("get_temperature", "city"))
}


def with_openai(url, streams, question, options):
    import openai
    from openai.lib.streaming.chat import ChatCompletionStreamState

    client = openai.OpenAI(base_url=url, api_key=KEY)
    about = (
        {"name": n, "description": f.__doc__, "parameters": SCHEMAS[n]}
        for n, f in FUNCTIONS.items()
    )
    fields = {"model": MODEL, "temperature": 0, "reasoning_effort": "none", **options}
    fields["tools"] = [{"type": "function", "function": each} for each in about]
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    for _ in range(6):
        if streams:
            state = ChatCompletionStreamState()
            for part in client.chat.completions.create(messages=messages, stream=True, **fields):
                state.handle_chunk(part)
            reply = state.get_final_completion()
        else:
            reply = client.chat.completions.create(messages=messages, **fields)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            result = FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


async def with_agents_sdk(url, streams, question, options):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=url, api_key=KEY)
    agent = agents.Agent(
        name="helper",
        instructions=SYSTEM,
        tools=[*map(agents.function_tool, FUNCTIONS.values())],
        model=agents.OpenAIChatCompletionsModel(MODEL, client),
        model_settings=agents.ModelSettings(temperature=0, reasoning={"effort": "none"}, **options),
    )
    if not streams:
        return (await agents.Runner.run(agent, question)).final_output
    result = agents.Runner.run_streamed(agent, question)
    async for _ in result.stream_events():
        pass
    return result.final_output


def with_langchain(url, streams, question, options):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    fields = {"temperature": 0, "reasoning_effort": "none", "streaming": streams}
    model = ChatOpenAI(model=MODEL, base_url=url, api_key=KEY, model_kwargs=options, **fields)
    agent = create_agent(model, [*FUNCTIONS.values()], system_prompt=SYSTEM)
    return agent.invoke({"messages": [("user", question)]})["messages"][-1].content


def errors(url, streams):
    """The classes of what each framework raises for too long a prompt, and for a wrong key."""
    import litellm
    from langchain_openai import ChatOpenAI

    litellm.telemetry, litellm.suppress_debug_info = False, True

    def by_langchain(text, key):
        ChatOpenAI(model=MODEL, base_url=url, api_key=key, streaming=streams).invoke(text)

    def by_litellm(text, key):
        messages = [{"role": "user", "content": text}]
        litellm.completion(f"openai/{MODEL}", messages, api_base=url, api_key=key, stream=streams)

    raised = []
    for ask in (by_langchain, by_litellm):
        for text, key in (("word " * 100_000, KEY), ("Hello", "wrong")):
            try:
                ask(text, key)
            except Exception as error:
                raised.append([each.__name__ for each in type(error).__mro__])
    return raised


if __name__ == "__main__":
    name, url, mode, *task = sys.argv[1:]
    answer = globals()[name](url, mode == "stream", *(TASKS[task[0]] if task else ()))
    answer = asyncio.run(answer) if asyncio.iscoroutine(answer) else answer
    print(json.dumps({"answer": answer, "called": called}))
