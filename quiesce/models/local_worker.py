"""The local model's process: requests on stdin, chat-completions events on stdout, one JSON line each."""

import hashlib
import io
import json
import shutil
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import huggingface_hub
import mistralrs
from filelock import FileLock

from quiesce.errors import describe_error
from quiesce.utils.child_process import exit_with_parent, open_reply_stream

FILE_PATTERNS = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]
QUANTIZATION = "Q4K"  # on a CPU, prompt processing is six times as fast as with Q8_0 or Q4_0


def _load_model(source: str) -> Any:
    """Load the model `source`. The first load caches quantized weights, which makes later loads ten times as fast."""
    directory = Path(source).expanduser()
    file_signatures = [(str(file.resolve()), file.stat().st_mtime) for file in sorted(directory.glob("*.safetensors"))]
    key = hashlib.sha256(repr((source, file_signatures, version("mistralrs"))).encode()).hexdigest()[:16]
    cache = huggingface_hub.cached_assets_path("quiesce", key)
    library: Any = mistralrs
    with FileLock(f"{cache}.lock"):
        if not (cache / "ready").exists():
            if not directory.is_dir():
                print(f"Downloading {source} to the cache.", file=sys.stderr)
                directory = Path(huggingface_hub.snapshot_download(source, allow_patterns=FILE_PATTERNS))
            print(f"Quantizing {source} (first load only, about one minute).", file=sys.stderr)
            shutil.rmtree(cache)
            cache.mkdir()
            model_spec = library.Which.Plain(model_id=str(directory), write_uqff=str(cache / "model.uqff"))
            runner = library.Runner(which=model_spec, in_situ_quant=QUANTIZATION, token_source="none")
            (cache / "ready").touch()
            return runner
    model_spec = library.Which.Plain(model_id=str(cache), from_uqff=sorted(file.name for file in cache.glob("*.uqff")))
    return library.Runner(which=model_spec, token_source="none")


def _generate_events(runner: Any, request: dict[str, Any]) -> Any:
    schema = request.pop("schema")
    grammar = {"grammar": json.dumps(schema), "grammar_type": "json_schema"} if schema else {}
    library: Any = mistralrs
    completion_request = library.ChatCompletionRequest(model="default", stream=True, **request, **grammar)
    for chunk in runner.send_chat_completion_request(completion_request):
        choice, usage = chunk.choices[0], chunk.usage
        yield {
            "choices": [{"delta": {"content": choice.delta.content}, "finish_reason": choice.finish_reason}],
            "usage": usage and {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens},
        }


def main(source: str, parent_pid: int) -> None:
    output = io.TextIOWrapper(open_reply_stream(), line_buffering=True)
    exit_with_parent(parent_pid)
    runner = None
    for line in sys.stdin:
        try:
            runner = runner or _load_model(source)
            for event in _generate_events(runner, json.loads(line)):
                print(json.dumps(event), file=output)
        except Exception as error:
            hint = "Start a new thread if this one is long" if runner else "Check its name and the network"
            print(
                json.dumps({"error": f"The local model {source} failed: {describe_error(error)[:300]}. {hint}."}),
                file=output,
            )
