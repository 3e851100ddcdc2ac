import base64
import html
import itertools
import json
import pprint
import re
import reprlib
import shlex
from urllib.parse import quote, quote_plus

import pytest
from pygments import highlight
from pygments.formatters import HtmlFormatter, Terminal256Formatter
from pygments.lexers import PythonLexer

from labkit.runs.privacy import shareable, shareable_command

HUB_TOKEN = "hf_" + "aB3" * 11
# No stretch of these is long enough to be hidden on its own.
SECRETS = ["Zq1\"Zq2\\Zq3<Zq4>&Zq5'Zq6", "Zq1é Zq2😀Zq3/Zq4+Zq5", "Zq1\\nZq2%41Zq3&lt;Zq4$`Zq5", "Zq1-Zq2\nZq3\tZq4"]
ESCAPINGS = {
    "repr": repr,
    "ascii": ascii,
    "bytes": lambda text: repr(text.encode()),
    "json": lambda text: json.dumps(text).replace("/", "\\/"),
    "html": html.escape,
    "xml": lambda text: html.escape(text).encode("ascii", "xmlcharrefreplace").decode(),
    "link": lambda text: f'<a href="?key={quote(text, safe="")}">here</a>',
    "form": quote_plus,
    "shell": shlex.quote,
    "regex": re.escape,
    "csv": lambda text: text.replace('"', '""'),
    "wrapped": lambda text: pprint.pformat(text, width=10),
    "html colours": lambda text: highlight(text, PythonLexer(), HtmlFormatter()),
    "terminal colours": lambda text: highlight(text, PythonLexer(), Terminal256Formatter()),
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("in /users/ann/model and '/users/ann'.", "in ~/model and '~'."),
        ("\x1b[32m/users/ann/a.py", "\x1b[32m~/a.py"),
        ("file:///home/bob/a /Users/eve.x/b", "file://~/a ~/b"),
        ("/users/anna /data/users/ann /mnt/home/x", "/users/anna /data/users/ann /mnt/home/x"),
        (f"Bearer {HUB_TOKEN}", "Bearer [hidden]"),
        ("https://ann:pw@host/a", "https://[hidden]@host/a"),
        (repr(f"a\n{HUB_TOKEN}\n/users/ann/b"), r"'a\n[hidden]\n~/b'"),
        ("next=https%3A%2F%2Fann%3Apw%40host", "next=https%3A%2F%2F[hidden]%40host"),
        ("https://ann:p@w@host/a https://host:80/a@b", "https://[hidden]@host/a https://host:80/a@b"),
        ("%" + "25" * 5000 + "\\" * 5000, "%" + "25" * 5000 + "\\" * 5000),
        ("from-the-shell, false", "[hidden], false"),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_what_is_hidden(monkeypatch, text, expected):
    for name, value in {"HOME": "/users/ann/", "CI_JOB_TOKEN": "from-the-shell", "USE_TOKEN": "false"}.items():
        monkeypatch.setenv(name, value)
    assert shareable({text: [text], "image/png": text}, {}) == {expected: [expected], "image/png": text}


@pytest.mark.parametrize("secret", SECRETS)
def test_a_secret_is_hidden_however_it_was_escaped_once_or_twice(secret):
    leaks = {}
    for inner, outer in itertools.product(ESCAPINGS, [None, *ESCAPINGS]):
        text = ESCAPINGS.get(outer, str)(ESCAPINGS[inner](secret))
        cleaned = shareable(f"before {text} after", {"api_key": secret})
        if "Zq" in cleaned or not re.fullmatch(r"(?s)before .*\[hidden\].* after", cleaned):
            leaks[inner, outer] = cleaned
    assert leaks == {}


def test_so_are_its_encodings_and_what_is_left_of_it_when_it_is_cut():
    secret = "Zq1-Zq2-Zq3-Zq4-Zq5-Zq6-Zq7-Zq8-Zq9"
    assert shareable([reprlib.repr(secret), secret.encode().hex()], {"token": secret}) == [
        "'[hidden]...[hidden]'",
        "[hidden]",
    ]
    for user in ("a", "an", "ann"):
        header = base64.b64encode(f"{user}:{secret}".encode()).decode()
        assert re.fullmatch(r"\w{,8}\[hidden\]", shareable(header, {"token": secret}))


def test_a_parameter_is_hidden_whatever_its_type_and_a_short_password_beside_its_name():
    parameters = {"password": "cat", "secret": 12345678, "options": {"api_key": ["Zq1-Zq2-Zq3"]}, "pad_token": "<pad>"}
    hidden = {"password": "[hidden]", "secret": "[hidden]", "options": {"api_key": ["[hidden]"]}, "pad_token": "<pad>"}
    assert shareable([parameters, 'password = "cat"  # a cat'], parameters) == [
        hidden,
        'password = "[hidden]"  # a cat',
    ]
    words = [word for name, value in parameters.items() for word in ("-p", name, str(value))]
    assert shlex.split(shareable_command(words, [parameters]))[2::3] == list(map(str, hidden.values()))


def test_no_file_holds_an_escaped_secret_or_half_of_one(workspace):
    show = "import html; print([api_key]); display({'text/html': html.escape(api_key)}, raw=True)"
    cut = "raise ValueError('x' * 980 + api_key + 'x' * 2000)"  # the message is abridged within it
    source = workspace.notebook("a", show, "labkit.skip(repr(api_key))", cut, parameters="api_key = ''\nurl = ''")
    workspace.run(source, "-p", "api_key", SECRETS[0], "--sweep", "url", f"key={quote(SECRETS[0])}")
    written = {path.name: path.read_text() for path in workspace.out.iterdir()}
    assert (len(written), [name for name, text in written.items() if "Zq" in name + text]) == (4, [])


def test_nothing_that_is_written_holds_a_token_or_the_home_folder_and_the_command_runs_again(workspace):
    home = workspace.folder / "ann smith"
    workspace.notebook(
        "ann smith/a",
        ("basis", "import os; print(model, api_key, os.environ['HF_TOKEN'])"),
        "import traceback; traceback.print_stack(limit=1); labkit.skip(model)",
        "labkit.record(model, os.path.exists(model), at_least=1)",
        "labkit.finish()",
        parameters="model = ''\napi_key = ''\nseed = 7",
    )
    (home / "it's").touch()
    environment = {"HOME": str(home), "HF_TOKEN": "an-old-style-token"}
    settings = ["--sweep", "model", f"{home}/it's", "-p", "api_key", "typed-secret"]
    options = ["--baseline", workspace.out / "b.json", "--update-baseline"]
    assert workspace.run(home / "a.ipynb", *settings, *options, **environment).returncode == 0

    written = {path.name: path.read_text() for path in workspace.out.iterdir()}
    assert len(written) == 5
    for private in ("ann smith", "an-old-style-token", "typed-secret"):
        assert [name for name, text in written.items() if private in name + text] == []

    [run] = workspace.results["runs"]
    assert run["seeds"] == {"seed": 7}
    assert run["command"] in workspace.page.select_one(".run .command").text
    assert workspace.labkit(*shlex.split(run["command"])[1:], **environment).returncode == 0
    assert workspace.results["runs"][0]["metrics"] == run["metrics"]
