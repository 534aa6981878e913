"""Loading of YAML, JSON and `.env` files."""

import io
import json
import re
from pathlib import Path
from typing import Any

import yaml
from dotenv import load_dotenv
from dotenv.parser import parse_stream

from quiesce.errors import ConfigError, describe_error
from quiesce.settings.base import Section, validate_settings
from quiesce.utils.text import decode_text

MAX_FILE_BYTES = 1_000_000
_BOOL_TAG = "tag:yaml.org,2002:bool"


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        existing_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in existing_keys:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value!r} is set twice", key.start_mark)
                existing_keys.add(key.value)
                key.tag = "tag:yaml.org,2002:str" if key.tag == _BOOL_TAG else key.tag  # a key such as `on` is a string
        return super().construct_mapping(node, deep)


class Yaml12Loader(yaml.CSafeLoader):
    """A loader for OpenAPI documents, which parses NO and 2020-01-01 as strings, as YAML 1.2 does."""

    yaml_implicit_resolvers = {
        first_character: [
            resolver
            for resolver in resolvers
            if resolver[0] != _BOOL_TAG and not resolver[0].endswith((":timestamp", ":value"))
        ]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


Yaml12Loader.add_implicit_resolver(_BOOL_TAG, re.compile("^(?:true|false)$", re.I), list("tTfF"))


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    try:
        if path.stat().st_size > limit:
            raise ConfigError(f"{path} is over the size limit of {limit:,} bytes.")
        return decode_text(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not Unicode text. Save it as UTF-8.") from None


def load_yaml(file: Path, limit: int = MAX_FILE_BYTES, loader: Any = _UniqueKeyLoader) -> Any:
    """Parse `file` as YAML, or as JSON if it ends in `.json`, because YAML rejects tab indentation."""
    text = read_text(file, limit)
    try:
        return json.loads(text) if file.suffix.lower() == ".json" else yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{file}{line}: {error.problem}. Fix the YAML syntax.") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{file}, line {error.lineno}: {error.msg}. Fix the JSON syntax.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ConfigError(
            f"{file} is not valid YAML ({describe_error(error)}). Quote the value if it is text."
        ) from None


def read_yaml[S: Section](file: Path, schema: type[S]) -> S:
    data = load_yaml(file)
    try:
        return validate_settings(schema, {} if data is None else data, file)
    except ConfigError:
        for line_number, line in enumerate(read_text(file).splitlines(), 1):
            if ":\xa0" in line:  # as in text copied from a web page
                raise ConfigError(
                    f"{file}, line {line_number}: a no-break space follows the colon. Replace U+00A0 with U+0020."
                ) from None
        raise


def load_env_file(path: Path = Path(".env")) -> None:
    """Load the `.env` file at `path` into the environment, without overriding existing variables."""
    if not path.is_file():
        return
    text = read_text(path)
    for binding in parse_stream(io.StringIO(text)):
        if binding.error or "\0" in binding.original.string or (binding.key and binding.value is None):
            whitespace_length = len(binding.original.string) - len(binding.original.string.lstrip())
            line = binding.original.line + binding.original.string.count("\n", 0, whitespace_length)
            raise ConfigError(f"{path}, line {line}: expected NAME=value. Fix or remove that line.")
    load_dotenv(stream=io.StringIO(text))
