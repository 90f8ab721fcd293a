"""The bodies of requests."""

from typing import Any, Literal

from pydantic import Field, StrictBool, StrictInt

from unspool.server.generation import fields
from unspool.server.generation.vectors import Side
from unspool.server.http.body import Body
from unspool.server.http.errors import APIError


class StreamOptions(Body):
    """Whether a stream ends with the usage."""

    include_usage: StrictBool | None = None


class Generating(fields.Generating):
    """The fields that chat and text completions share."""

    stream_options: StreamOptions | None = None
    structured_outputs: dict[str, Any] | None = Field(
        None, description="As in vLLM: one of json, json_object, choice, regex and grammar."
    )
    response_format: fields.ResponseFormat | None = None


class Completion(Generating, fields.Completing):
    """One or more prompts to continue."""

    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]] | None = None
    logprobs: StrictInt | StrictBool | None = Field(None, description="How many alternatives to report.")
    echo: StrictBool | None = None


class ChatCompletion(Generating, fields.Chatting):
    """A history to reply to."""

    messages: fields.History
    logprobs: StrictBool | None = None
    top_logprobs: fields.Alternatives | None = None
    continue_final_message: StrictBool | None = Field(None, description="The last assistant message goes on.")
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    reasoning_effort: str | None = Field(None, description='For the template; "none" turns thinking off.')


class Embeddings(fields.ForModel):
    """Texts to turn into vectors."""

    input: str | list[str] | list[StrictInt] | list[list[StrictInt]] = Field(examples=["Hello"])
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: StrictInt | None = Field(None, ge=1)
    input_type: Side = Field(None, description="Adds the prefix that a model for search expects.")
    user: str | None = None

    def texts(self) -> list[str]:
        texts = [self.input] if isinstance(self.input, str) else [one for one in self.input if isinstance(one, str)]
        if not texts:
            raise APIError(
                "input must be text, or a list of texts. Token ids would be another model's: "
                "in LangChain, set check_embedding_ctx_length=False.",
                "input",
            )
        return texts


def name_of(tool: Any) -> Any:
    """Of a function or a custom tool, however it is wrapped. None for one that is hosted, or malformed."""
    function = tool.get("function") or tool.get("custom") or tool if isinstance(tool, dict) else None
    return function.get("name") if isinstance(function, dict) else None
