"""The Codex command line, unchanged and with the settings of docs/agents.md, against a scripted model."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.api import PATIENCE
from tests.support.needs import lacking
from tests.support.roles import Roles
from tests.support.scripted import Scripted, make_scripted_model, marked_tokenizer

HERE = Path(__file__).parent
MANUAL = (HERE.parents[2] / "docs/agents.md").read_text()
CONTEXT = 65536
"""Codex's own instructions and tools are 40 KB, and this model has a token for each byte."""
FOR_TESTS = """
approval_policy = "never"
sandbox_mode = "workspace-write"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
"""


def from_manual(language):
    return re.search(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)[1].replace("my-model", "tiny")


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


class Codex:
    """Runs Codex with a home and a working folder of its own."""

    def __init__(self, program, url, folder):
        self.work = folder / "work"
        self._home = folder / "home"
        self._program = program
        self._settings = FOR_TESTS + from_manual("toml").replace("http://127.0.0.1:8000", url)
        self.work.mkdir()
        self._home.mkdir()

    def set(self, line):
        self._settings = f"{line}\n{self._settings}"

    def describe_model(self):
        """Give Codex the manual's catalog, which also has far shorter instructions than its own."""
        catalog = self._home / "models.json"
        catalog.write_text(from_manual("json"))
        self.set(f'model_catalog_json = "{catalog}"')

    def run(self, *arguments):
        """Run one turn, and return its events."""
        (self._home / "config.toml").write_text(self._settings)
        home = str(self._home)
        process = subprocess.Popen(
            [self._program, "exec", "--json", "--strict-config", "--skip-git-repo-check", *arguments],
            cwd=self.work,
            env={"PATH": os.environ["PATH"], "HOME": home, "CODEX_HOME": home, "BATON_API_KEY": "none"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            output, _ = process.communicate(timeout=2 * PATIENCE)
        finally:
            # The program is a launcher, so what it started must end too.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        print(output)
        return [json.loads(line) for line in output.splitlines()]


def items(events, kind):
    """Return a successful turn's finished items of one kind."""
    assert events[-1]["type"] == "turn.completed"
    finished = [event["item"] for event in events if event["type"] == "item.completed"]
    return [item for item in finished if item["type"] == kind]


def answer(events):
    return items(events, "agent_message")[-1]["text"]


@pytest.fixture(scope="module")
def program():
    path = Path(os.environ.get("CODEX", ""))
    if not path.is_file():
        lacking("Codex is missing: install node and npm, and run `make test-agents`")
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
        lacking("Codex may reach only loopback, and making a network namespace needs root")
    return path


@pytest.fixture(scope="module")
def model(program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("codex")
    with Roles(make_scripted_model(folder / "model", positions=CONTEXT), folder, print_logs=False) as roles:
        roles.flags["kv_cache_tokens"] = 2 * CONTEXT
        yield Scripted(roles, folder / "script")


@pytest.fixture
def codex(program, model, tmp_path):
    api = model.router("qwen3").api
    yield Codex(program, api.url, tmp_path)
    api.assert_clean()


def test_codex_runs_a_command_and_sends_the_reply_back_as_the_model_wrote_it(codex, model):
    (codex.work / "note.txt").write_text("Buy oolong.")
    first_reply = thought("I should look.") + "Reading it.\n" + call("exec_command", cmd="cat note.txt")
    model.say(first_reply, after={"<tool_response>": "It is about tea."})
    events = codex.run("What is in the note?")
    (command,) = items(events, "command_execution")
    assert (command["exit_code"], command["aggregated_output"]) == (0, "Buy oolong.")
    assert answer(events) == "It is about tea."
    first, second = model.prompts()
    assert second.startswith(first + first_reply) and "Buy oolong." in second
    assert events[-1]["usage"]["cached_input_tokens"] >= len(marked_tokenizer().encode(first).ids)


def test_codex_applies_a_patch_through_its_custom_tool(codex, model):
    patch = '*** Begin Patch\n*** Add File: hello.py\n+print("hello")\n*** End Patch\n'
    first_reply = call("apply_patch", input=patch)
    model.say(first_reply, after={"<tool_response>": "Written."})
    codex.describe_model()
    assert answer(codex.run("Write hello.py.")) == "Written."
    assert (codex.work / "hello.py").read_text() == 'print("hello")\n'
    first, second = model.prompts()
    assert "must follow this Lark grammar:\\nstart:" in first
    assert second.startswith(first + first_reply)


def test_codex_calls_an_mcp_server_through_its_namespace(codex, model):
    first_reply = call("mcp__notes__find", topic="tea")
    model.say(first_reply, after={"<tool_response>": "Oolong."})
    codex.describe_model()
    server = f'command = "{sys.executable}", args = ["{HERE / "notes_server.py"}"], required = true'
    codex.set(f"mcp_servers.notes = {{ {server} }}")
    events = codex.run("Which tea?")
    (used,) = items(events, "mcp_tool_call")
    assert (used["server"], used["tool"], used["status"]) == ("notes", "find", "completed")
    assert answer(events) == "Oolong."
    first, second = model.prompts()
    assert '"name": "mcp__notes__find"' in first
    assert second.startswith(first + first_reply) and "The note on tea says: oolong." in second


def test_codex_goes_on_from_a_summary_when_its_context_fills(codex, model):
    after = {"CONTEXT CHECKPOINT": "We listed the folder.", "We listed the folder.": "It is empty."}
    model.say(call("exec_command", cmd="ls"), after)
    codex.describe_model()
    codex.set("model_auto_compact_token_limit = 5000")
    assert answer(codex.run("What is here?")) == "It is empty."
    assert "<tool_response>" not in model.prompts()[-1]


def test_codex_recognises_a_prompt_that_is_too_long(codex):
    last = codex.run("word " * (CONTEXT // 5))[-1]
    assert last["type"] == "turn.failed"
    assert "Codex ran out of room" in last["error"]["message"]
