"""Reading the YAML files that a command is given."""

import yaml

from abreast.errors import ConfigurationError
from abreast.utils.text import read_text


def with_files_read(arguments: list[str]) -> list[str]:
    """The arguments, with the text of each `--config` file in place of its name."""
    result = []
    remaining = iter(arguments)
    for argument in remaining:
        flag, equals, value = argument.partition("=")
        if flag not in ("-c", "--config"):
            result.append(argument)
        elif text := read_config(value if equals else next(remaining, "")):
            result.append(f"--config={text}")
    return result


def read_config(name: str) -> str:
    """The file's text, checked. Empty if it sets nothing."""
    if not name:
        raise ConfigurationError("--config needs the name of a YAML file.")
    text = read_text(name, "the config file")
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        advice = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise ConfigurationError(f"{name}, line {line}, is not valid YAML: {error.problem}.{advice}") from None
    except yaml.YAMLError:
        raise ConfigurationError(f"{name} is not a text file. Save it as UTF-8.") from None
    if root is None:
        return ""
    if not isinstance(root, yaml.MappingNode):
        raise ConfigurationError(f"{name} must hold keys such as `model:` and `trainer:`.")
    _require_distinct_keys(root, name, set())
    return text + "\n"


def _require_distinct_keys(node: yaml.Node, name: str, visited: set[int]) -> None:
    """YAML readers keep the last of two equal keys, which would drop the first one's settings."""
    if id(node) in visited or not isinstance(node, yaml.CollectionNode):
        return
    visited.add(id(node))
    lines: dict[str, int] = {}
    for item in node.value:
        if isinstance(node, yaml.MappingNode):
            key, item = item
            word, line = str(key.value), key.start_mark.line + 1
            if word in lines:
                raise ConfigurationError(f"{name} sets {word!r} twice, on lines {lines[word]} and {line}. Keep one.")
            lines[word] = line
        _require_distinct_keys(item, name, visited)
