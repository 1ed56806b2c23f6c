import json
import shutil
from pathlib import Path

from click.testing import CliRunner

from graphcheck.cli import main

SAMPLES = Path(__file__).parent / "samples"
TINY = SAMPLES / "model" / "tiny_cnn.py"


def run(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments])


def report(*arguments):
    """Return the exit status and the JSON of a command."""
    result = run(*arguments, "--json", "-")
    return result.exit_code, json.loads(result.stdout)


def copy_of(sample, tmp_path):
    return Path(shutil.copytree(SAMPLES / sample, tmp_path / "dump"))
