"""From text to documents: YAML, JSON as people type it, command-line flags and printed arguments."""

from __future__ import annotations

import json
import re
from typing import Any

import json5
import yaml

from dtypescope.errors import ConfigError
from dtypescope.recipe.configs.document import SECTION, Document, Entry, Value, check_depth, join_key, place
from dtypescope.recipe.configs.text import Block

_MAX_RELAXED_JSON = 20_000  # characters; json5 is a few hundred times slower than json

_JSON_TOKEN = re.compile(
    r"""(?P<string>"(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?)|(?P<comment>(?://|\#)[^\n]*|/\*[\s\S]*?(?:\*/|\Z))"""
    r"""|(?P<word>[\w.+-]+)|\s+|."""
)
_JSON_WORDS = {"inf": "Infinity", "-inf": "-Infinity", "nan": "NaN", "true": "true", "false": "false"}
_JSON_WORDS |= {"none": "null", "null": "null", "auto": '"auto"', "...": ""}
_COMMENT_LINE = re.compile(r"^[ \t]*(?:#|//).*", re.MULTILINE)
_YAML_KEY = re.compile(r"^ *[\w.]+:(?: |$)", re.MULTILINE)
_FLAG = re.compile(
    r"""(?<!\S)--([A-Za-z][\w-]*)(?:=|[ \t]*)((?:"[^"\n]*"|'[^'\n]*'|(?!--)[^\s\\#]+|[ \t](?=[^\s\\#]))*)"""
)
_CALL = re.compile(r"(?:Arguments|Config)\([ \t]*$")
_ASSIGNMENT = re.compile(r"[ \t]*(\w+) ?= ?([^#]*)")


def parse(block: Block, name: str) -> list[Document]:
    """The documents in a block of text. Raises a ConfigError that names the line if it is malformed."""
    text = "\n" * (block.first_line - 1) + block.text
    code = _COMMENT_LINE.sub("", text).strip()
    if code.startswith(("{", "/*")):
        return _json_or_yaml(text, text, name)
    if re.match(r'"[\w.]+"\s*:', code):  # some keys copied out of a JSON file
        return _json_or_yaml("{" + text + "\n}", text, name)
    if any(_CALL.search(line[-40:]) for line in code.split("\n")):
        return _printed_arguments(text, name)
    if not _YAML_KEY.search(code) and _FLAG.search(code):
        return [_flags(text, name)]
    return _yaml(text, name)


def _json_or_yaml(as_json: str, as_yaml: str, name: str) -> list[Document]:
    strict, lines = _scan_json(as_json.translate({0x201C: '"', 0x201D: '"'}) if '"' not in as_json else as_json, name)
    try:
        data = _load_json(strict)
    except json.JSONDecodeError as error:
        if _YAML_KEY.search(as_yaml) and not as_yaml.lstrip().startswith("{"):
            return _yaml(as_yaml, name)  # YAML whose first key is in quotes
        problem = "the text ends before the last brace closes" if not strict[error.pos :].strip() else error.msg
        raise ConfigError(
            f"{place(name, error.lineno)}: this isn't valid JSON ({problem}). "
            "Look for a missing comma, quote or brace on that line or the one before."
        ) from None
    document = Document(name, "json")
    document.add_plain(data, lines)
    return [document]


def _load_json(text: str) -> Any:
    try:
        return json.loads(text, parse_int=str, parse_float=str, strict=False)
    except json.JSONDecodeError as error:
        if len(text) > _MAX_RELAXED_JSON:
            raise
        try:
            return json5.loads(text)  # single quotes and bare keys
        except (ValueError, RecursionError):
            raise error from None


def _scan_json(text: str, name: str) -> tuple[str, dict[str, int]]:
    """The text without comments, trailing commas or Python's words, and the line of each dotted key."""
    parts: list[str] = []
    lines: dict[str, int] = {}
    parents: list[str] = []
    key, line, previous = "", 1, 0
    for match in _JSON_TOKEN.finditer(text):
        token = match[0]
        line += token.count("\n")
        if match.lastgroup == "comment" or token.isspace():
            parts.append(" " + "\n" * token.count("\n"))
            continue
        if token in ("{", "["):
            parents.append(key)
            check_depth(len(parents), name, line)
        elif token in ("}", "]") and parents:
            key = parents.pop()
            if parts[previous] == ",":
                parts[previous] = ""
        elif token == ":" and parents:
            key = join_key(parents[-1], parts[previous])
            lines[key] = line
        elif token == "," and (not parents or parts[previous] in (",", "{")):
            continue  # what is left when lines are cut out
        elif match.lastgroup == "word" and not (token := _JSON_WORDS.get(token.lower(), token)):
            continue
        previous = len(parts)
        parts.append(token)
    return "".join(parts), lines


class _Composer(yaml.SafeLoader):
    """Composes nodes, which carry line numbers, and constructs nothing, so no tag can run code."""

    def __init__(self, text: str, counter: Document) -> None:
        super().__init__(text)
        self.counter = counter
        self.depth = 0

    def compose_node(self, parent: yaml.Node | None, index: int) -> yaml.Node | None:
        self.depth += 1
        self.counter.count_value(self.depth, self.line + 1)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def _yaml(text: str, name: str) -> list[Document]:
    # PyYAML refuses every tab, though only one in the indentation is ambiguous.
    text = re.sub(r"(?m)^([ \t]*)(.*)", lambda line: line[1] * bool(line[2]) + line[2].replace("\t", " "), text)
    documents: list[Document] = []
    try:
        composer = _Composer(text, Document(name, "yaml"))
        while composer.check_node():
            node = composer.get_node()
            if isinstance(node, yaml.MappingNode):
                documents.append(Document(name, "yaml", visited=documents[-1].visited if documents else 0))
                _add_node(documents[-1], node, "", None, 0)
    except yaml.MarkedYAMLError as error:
        raise _yaml_error(error, name) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(f"{name} holds a character that YAML doesn't allow. Save it as UTF-8.") from None
    return documents


def _yaml_error(error: yaml.MarkedYAMLError, name: str) -> ConfigError:
    # PyYAML's own message quotes the line, which may hold a token.
    problem = error.problem or "unreadable"
    mark = error.context_mark if "simple key" in (error.context or "") or "end of" in problem else error.problem_mark
    where = place(name, mark.line + 1 if mark else None)
    if "'\\t'" in problem:
        return ConfigError(f"{where}: this line is indented with a tab, which YAML forbids. Use spaces.")
    return ConfigError(
        f"{where}: this isn't valid YAML ({problem:.80}). "
        "Check the indentation, the quotes and the space after the colon, on that line and the one before."
    )


def _add_node(document: Document, node: yaml.Node, key: str, line: int | None, depth: int) -> None:
    document.count_value(depth, line)
    value: Value
    if isinstance(node, yaml.MappingNode):
        value = SECTION if node.value else None
        _add_pairs(document, node, key, depth, inherited=False)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:  # only to count them: no setting lives inside a list
            _count(document, item, depth + 1)
        items = [item for item in node.value if not item.tag.endswith(":null")]
        value = tuple(item.value if isinstance(item, yaml.ScalarNode) else SECTION for item in items)
    else:
        value = None if node.tag.endswith(":null") else node.value
    if key:
        document.add(key, Entry(value, document.name, line))


def _add_pairs(document: Document, node: yaml.MappingNode, key: str, depth: int, *, inherited: bool) -> None:
    document.count_value(depth, node.start_mark.line + 1)
    merged = []
    for name, item in node.value:
        if name.tag.endswith(":merge"):
            merged += item.value if isinstance(item, yaml.SequenceNode) else [item]
        elif not isinstance(name, yaml.ScalarNode) or (inherited and join_key(key, name.value) in document.entries):
            document.count_value(depth, None)
        else:
            _add_node(document, item, join_key(key, name.value), name.start_mark.line + 1, depth + 1)
    for item in merged:
        if isinstance(item, yaml.MappingNode):
            _add_pairs(document, item, key, depth + 1, inherited=True)


def _count(document: Document, node: yaml.Node, depth: int) -> None:
    document.count_value(depth, node.start_mark.line + 1)
    if not isinstance(node, yaml.ScalarNode):
        for item in node.value:
            _count(document, item[1] if isinstance(item, tuple) else item, depth + 1)


def _flags(text: str, name: str) -> Document:
    """A launch command: `--fp16 --lora_target q_proj,v_proj`."""
    document = Document(name, "flags")
    for number, line in enumerate(_COMMENT_LINE.sub("", text).split("\n"), 1):
        for flag, typed in _FLAG.findall(line):
            # A launcher's last flag is followed by the script.
            value = " ".join(word for word in typed.split() if not word.endswith(".py"))
            _add_argument(document, flag.replace("-", "_"), value or "true", number)
    return document


def _printed_arguments(text: str, name: str) -> list[Document]:
    """`TrainingArguments(` and then a `key=value,` a line, as a log prints it and as scripts spell it."""
    documents: list[Document] = []
    inside = False
    for number, line in enumerate(text.split("\n"), 1):
        if _CALL.search(line[-40:]):
            documents.append(Document(name, "python"))
            inside = True
        elif line.strip().startswith(")"):
            inside = False
        elif inside and (match := _ASSIGNMENT.match(line)):
            _add_argument(documents[-1], match[1], match[2].strip().rstrip(","), number)
    return documents


def _add_argument(document: Document, name: str, typed: str, line: int) -> None:
    key, typed = join_key("", name), typed.strip("\"'")
    document.count_value(1, line)
    if typed.startswith(("{", "[")) and len(typed) < 1000:
        try:
            data = _load_json(_scan_json(typed, document.name)[0])
        except json.JSONDecodeError:
            pass  # an expression: it stays text, and is reported if the key matters
        else:
            document.add_plain(data, {key: line}, key)
            return
    document.add(key, Entry(typed, document.name, line))
