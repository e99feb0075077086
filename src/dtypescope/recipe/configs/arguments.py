"""Settings as arguments: a launch command's flags, and calls as scripts spell them and logs print them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from dtypescope.recipe.configs.document import Document, Entry, join_key
from dtypescope.recipe.configs.json_text import TOKEN, load_json

FLAG = re.compile(
    r"""(?<!\S)--([A-Za-z][\w-]*)(?:=|[ \t]*)((?:"[^"\n]*"|'[^'\n]*'|(?!--)[^\s\\#]+|[ \t](?=[^\s\\#]))*)"""
)
CALL = re.compile(r"(?:Arguments|Config|from_pretrained)\(")
_SCRIPT = re.compile(r"(?<!\S)\S+\.py(?!\S)")
_ASSIGNMENT = re.compile(r"\s*(\w+) ?= ?(.*)", re.DOTALL)
_PRINTED_ENUM = re.compile(r"<[\w.]+: (.*)>")
_LONGEST_LITERAL = 1000


def parse_flags(text: str, name: str) -> list[Document]:
    """`--fp16 --lora_target q_proj,v_proj`. A launcher's flags, before the script's name, are a document apart."""
    documents = []
    start = 1
    for part in _SCRIPT.split(text, maxsplit=1):
        documents.append(Document(name, "flags"))
        for number, line in enumerate(part.split("\n"), start):
            for flag, typed in FLAG.findall(line):
                _add_argument(documents[-1], flag.replace("-", "_"), typed.strip() or "true", number)
        start += part.count("\n")
    return documents


def parse_calls(text: str, name: str) -> list[Document]:
    """A document for each `TrainingArguments(...)`, `LoraConfig(...)` and the like. Nothing is evaluated."""
    documents: list[Document] = []
    end, line = 0, 1
    while call := CALL.search(text, end):
        document = Document(name, "python", visited=documents[-1].visited if documents else 0)
        document.count_value(1, line)
        documents.append(document)
        for start, argument in _arguments(text, call.end()):
            line, end = line + text.count("\n", end, start), start
            if match := _ASSIGNMENT.match(argument):
                _add_argument(document, match[1], match[2].strip(), line)
    return documents


def _arguments(text: str, start: int) -> Iterator[tuple[int, str]]:
    """Each argument with where it starts, and lastly an empty one where the call ends."""
    depth = 0
    argument: list[str] = []
    for token in TOKEN.finditer(text, start):
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        if depth < 0 or (depth == 0 and (token[0] == "," or (token[0].isspace() and "\n" in token[0]))):
            yield start, "".join(argument)
            start, argument = token.end(), []
            if depth < 0:
                break
        elif token.lastgroup != "comment":
            argument.append(token[0])
    else:
        yield start, "".join(argument)
        start = len(text)
    yield start, ""


def _add_argument(document: Document, name: str, typed: str, line: int) -> None:
    document.count_value(1, line)
    key, typed = join_key("", name), (enum[1] if (enum := _PRINTED_ENUM.fullmatch(typed)) else typed).strip("\"'")
    if typed.startswith(("{", "[", "(")) and len(typed) < _LONGEST_LITERAL:
        is_list = ":" not in typed and typed != "{}"  # or a tuple, or a set
        try:
            data = load_json(f"[{typed[1:-1]}]" if is_list else typed, document.name)[0]
        except json.JSONDecodeError:
            pass  # an expression: it stays text, and is reported if the key matters
        else:
            document.add_plain(data, {key: line}, key)
            return
    document.add(key, Entry(typed, document.name, line))
