"""A chat as OpenAI, ShareGPT, axolotl, LLaMA-Factory and torchtune write it, in the form that chat templates take."""

import json
from typing import Any

from abreast.errors import ConfigurationError, listed
from abreast.recipes.cells import is_blank, json_of, text_of
from abreast.recipes.files.records import Place

# "role" and "content", and where they apply "tool_calls", "reasoning_content", "name", "tool_call_id", and "train",
# which is False for an answer that gets no loss.
Message = dict[str, Any]

MEDIA = (
    "image",
    "images",
    "image_url",
    "input_image",
    "audio",
    "audios",
    "input_audio",
    "audio_url",
    "video",
    "videos",
)
TRL_ROUTE = "Use TRL's {} under `abreast run --replace-trainer`."
_CALL = "a call"
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), _CALL),
    **{name: name for name in ("system", "developer")},
}
_REASONING = "reasoning_content", "reasoning", "thinking"
# The keys that say whether a turn gets a loss, and the value of each that says yes.
_TRAINS = {"weight": 1, "train": 1, "training": 1, "loss": 1, "step_loss_mask": 1, "masked": 0}
_NOT_SUPPORTED = "train_detail", "train_details", "refusal", "loss_scale", "channel"
_ARGUMENTS = "arguments", "parameters", "args", "input"
_FORM = 'messages must be a list of {"role": ..., "content": ...}, with text as the content.'


def messages_of(value: Any, place: Place, unused: dict[str, None]) -> list[Message]:
    """`unused` collects the keys that mean nothing to training, such as a message's time."""
    listed_messages = json_of(value, "messages", place) if type(value) is str else value
    if not isinstance(listed_messages, list | None):
        raise place.error(_FORM)
    return [_message(each, place, unused) for each in listed_messages or ()]


def tools_of(value: Any, place: Place) -> list[dict[str, Any]]:
    tools = json_of(value, "tools", place) or []
    tools = [tools] if isinstance(tools, dict) else tools
    if not isinstance(tools, list) or not all(
        isinstance(each, dict) and each.keys() & {"function", "name"} for each in tools
    ):
        raise place.error('tools must be a list of {"name": ..., "parameters": ...}, or of OpenAI\'s tools.')
    return [each if "function" in each else {"type": "function", "function": each} for each in tools]


def history_of(value: Any, place: Place) -> list[Message]:
    """The earlier turns of an Alpaca row."""
    pairs = json_of(value, "history", place) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise place.error("history must be a list of pairs, each with an instruction and its answer.")
    roles = "user", "assistant"
    return [{"role": r, "content": text_of(t, "history", place)} for p in pairs for r, t in zip(roles, p, strict=True)]


def media_error(kind: str, place: Place) -> ConfigurationError:
    what = "audio" if "audio" in kind else "videos" if "video" in kind else "images"
    return place.error(f"the row has {what}, and `abreast finetune` trains on text. {TRL_ROUTE.format('SFTTrainer')}")


def _message(given: Any, place: Place, unused: dict[str, None]) -> Message:
    fields = {key.lower(): each for key, each in given.items()} if isinstance(given, dict) else {}
    has_content = bool(fields.keys() & {"content", "value", "tool_calls", "function_call"})
    fields = {key: each for key, each in fields.items() if not is_blank(each)}
    speaker = fields.pop("role", None) or fields.pop("from", None)
    if not isinstance(speaker, str) or not has_content:
        raise place.error(_FORM)
    if (role := _ROLES.get(speaker.lower())) is None:
        raise place.error(f"a message has the role {speaker!r}. Use one of: {listed(_ROLES, 20)}.")
    for key in fields.keys() & {*MEDIA, *_NOT_SUPPORTED}:
        raise (
            media_error(key, place)
            if key in MEDIA
            else place.error(f"a message's {key!r} is not supported. Remove it.")
        )
    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    calls = [json_of(fields.pop(key), key, place) for key in ("tool_calls", "function_call") if key in fields]
    if role == _CALL:
        thought, closing, call = content.rpartition("</think>") if type(content) is str else ("", "", content)
        role, content, calls = "assistant", thought + closing, [*calls, json_of(call, speaker, place)]
    if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(json_of(content, "content", place), ensure_ascii=False)
    text, thoughts = _content(content, place)
    thoughts += [text_of(fields.pop(key), key, place) for key in _REASONING if key in fields]
    message: Message = {"role": role, "content": text}
    if (calls or thoughts) and role != "assistant":
        raise place.error(f"a {role} message has tool calls or reasoning, which only the assistant's can have.")
    if calls:
        message["tool_calls"] = [
            _call(c, place) for each in calls for c in (each if isinstance(each, list) else [each])
        ]
    if thoughts:
        message["reasoning_content"] = "\n".join(dict.fromkeys(thoughts))
    message |= {key: text_of(fields.pop(key), key, place) for key in ("name", "tool_call_id") if key in fields}
    message |= _training(fields, role, place)
    unused |= dict.fromkeys(f"messages.{key}" for key in fields)
    return message


def _are_parts(content: Any) -> bool:
    kinds = (part.get("type") if isinstance(part, dict) else None for part in content)
    return isinstance(content, list) and all(kind in ("text", "output_text", *MEDIA) for kind in kinds)


def _training(fields: dict[str, Any], role: str, place: Place) -> Message:
    marks: Message = {}
    for key in [key for key in _TRAINS if key in fields]:
        value = json_of(given := fields.pop(key), key, place)
        if value not in (0, 1):
            raise place.error(f"a message's {key!r} is {given}. It must be 0 or 1, or false or true.")
        if value == _TRAINS[key] and role != "assistant":
            raise place.error(f"a {role} message has {key!r}: {given}, but only answers get a loss. Remove that key.")
        if value != _TRAINS[key] and role == "assistant":
            marks["train"] = False
    return marks


def _content(given: Any, place: Place) -> tuple[str, list[str]]:
    """The text, and the reasoning."""
    texts, thoughts = list[str](), list[str]()
    for part in given if isinstance(given, list) else [given]:
        if not isinstance(part, dict):
            texts.append(text_of(part, "content", place))
            continue
        if (kind := str(part.get("type", "text"))) in MEDIA:
            raise media_error(kind, place)
        for key in (key for key in _TRAINS if part.get(key) is not None):
            raise place.error(f"a part of a message has {key!r}. Only a whole message can go without a loss.")
        held = [part[key] for key in ("text", "value", "content", *_REASONING) if part.get(key) is not None]
        if kind not in ("text", "input_text", "output_text", *_REASONING) or len(held) != 1:
            raise place.error(f'a message has a part that is not like {{"type": "text", "text": ...}}: {part!s:.80}')
        (thoughts if kind in _REASONING else texts).append(text_of(held[0], "text", place))
    return "".join(texts), thoughts


def _call(given: Any, place: Place) -> dict[str, Any]:
    function = (given.get("function") or given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise place.error('a tool call must be like {"name": ..., "arguments": {...}}.')
    held = next((function[key] for key in _ARGUMENTS if function.get(key) is not None), None)
    if held is None and (others := function.keys() - {"name", "id", "type", "index", *_ARGUMENTS}):
        raise place.error(f"a tool call has {listed(map(repr, sorted(others)))}, and no 'arguments'.")
    arguments = json_of(held, "arguments", place)
    if not isinstance(arguments, dict | None):
        raise place.error(f"the arguments of the call of {function['name']} must be a JSON object.")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
    return call if given.get("id") is None else {"id": str(given["id"]), **call}
