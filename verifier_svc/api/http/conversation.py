"""OpenAI's messages and tools, as ours."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from draftwire.protocol.generation import Message
from draftwire.protocol.tools import Tool, ToolCall, json_text
from verifier_svc.api.http.fields import Document, FieldError, List, Object


class TextPart(Object):
    IGNORED = frozenset({"cache_control", "annotations", "id"})

    type: Literal["text"]
    text: str


class CalledFunction(Object):
    IGNORED = frozenset({"parsed_arguments"})

    name: str
    arguments: str | dict[str, Any] = ""


class CallFields(Object):
    IGNORED = frozenset({"index", "cache_control", "extra_content", "provider_specific_fields"})

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    def call(self) -> ToolCall:
        arguments = json_text("a call's arguments", self.function.arguments)
        return ToolCall(id=self.id, name=self.function.name, arguments=arguments)


class ChatMessage(Object):
    IGNORED = frozenset(
        {"type", "id", "cache_control"}
        # These are of an answer that is sent back whole, or of another provider's.
        | {"annotations", "parsed", "provider_specific_fields"}
        | {"reasoning_details", "thinking_blocks"}
    )

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: List[TextPart] = Field(default_factory=list)
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: List[CallFields] = Field(default_factory=list)
    tool_call_id: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def message(self) -> Message:
        return Message(
            "system" if self.role == "developer" else self.role,
            "\n".join(part.text for part in self.content),
            name=self.name,
            reasoning=self.reasoning_content or self.reasoning,
            tool_calls=[each.call() for each in self.tool_calls],
            tool_call_id=self.tool_call_id,
        )


class Function(Object):
    IGNORED = frozenset({"type"})  # Open WebUI repeats it here

    name: str
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False


class ToolFields(Object):
    IGNORED = frozenset({"cache_control"})

    type: Literal["function"] = "function"
    function: Function

    def tool(self) -> Tool:
        own = self.function
        return Tool(own.name, own.description, own.parameters or "", strict=own.strict)


class Conversation(Document):
    """All that goes into a chat's prompt."""

    messages: Annotated[List[ChatMessage], Field(min_length=1)]
    tools: List[ToolFields] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ToolFields = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str = ""
    # These are vLLM's.
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @model_validator(mode="after")
    def _starts_or_continues(self) -> "Conversation":
        if self.add_generation_prompt == self.continue_final_message:
            raise FieldError("add_generation_prompt", "it must differ from continue_final_message")
        return self

    def conversation(self) -> dict[str, Any]:
        """As the arguments of a Request."""
        choice = self.tool_choice
        return {
            "prompt": [each.message() for each in self.messages],
            "tools": [each.tool() for each in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.tool(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning_effort,
            "chat_template_kwargs": self.chat_template_kwargs,
            "continue_final_message": self.continue_final_message,
        }
