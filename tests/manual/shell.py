"""The commands of a page, split into words by a real shell that runs none of them."""

import re
import shutil
import subprocess

from tests.manual.pages import tokens

PROGRAMS = ("python", "python3", "quantscope", "make", "pip", "source", "git", "cd")
_BASH = shutil.which("bash")
_RECORDERS = "exec 3>&1\n" + "".join(
    f"""{name}() {{ printf '%s\\0' {name} "$@" >&3; echo >&3; }}\n""" for name in PROGRAMS
)
_PLACEHOLDERS = {
    r" \[[A-Z-][^\]]*\]": "",  # what is optional
    r"\b(DIR|OLD)\b": "outputs/mine/v0001",
    r"\bNEW\b": "outputs/mine/v0002",
}


def scripts(name):
    """Its shell blocks, and the commands in its text and tables. `…` repeats the command."""
    for token in tokens(name):
        text = token.content
        if token.type == "fence" and token.info == "sh":
            yield text
        elif token.type == "code_inline":
            text = re.sub(r"^… |^(?=\+experiment=\w+ \w)", "python -m pipeline ", text)
            if re.match(r"(python -m pipeline\S*|quantscope|make|pip) [^…]", text):
                yield text


def commands(script):
    for placeholder, value in _PLACEHOLDERS.items():
        script = re.sub(placeholder, value, script)
    done = subprocess.run(
        [_BASH, "-ec", _RECORDERS + script],
        env={"PATH": "/nonexistent"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stderr) == (0, ""), script
    return [line.split("\0") for line in done.stdout.split("\0\n") if line]
