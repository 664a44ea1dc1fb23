"""The texts that instruct the agents of synthesis: our file of them, and a user's file read over it."""

import difflib
import os
import re
from pathlib import Path

from support.errors import UserError, nearest
from support.settings import convert, read_recipe

Texts = dict[str, dict[str, str]]  # by table and key
DEFAULT: Texts = read_recipe(str(Path(__file__).parents[2] / "recipes" / "synthesis" / "instructions.toml"))
_PLACEHOLDER = r"(?<![\w}^])\{[a-z]{3,}\}"  # not the braces of \text{miles}
_NEEDED = r"\{(?:problem|notes|work|earlier)\}|(?m:^[A-Z]+:)"  # if the default has it, a user's text must too


def fill(text: str, **values: object) -> str:
    """Put each value in place of its {name}. Other braces, and those in the values, stay as they are."""
    return re.sub(r"\{(\w+)\}", lambda found: str(values.get(found[1], found[0])), text)


def read(path: str) -> Texts:
    texts = {table: dict(entries) for table, entries in DEFAULT.items()}
    if not path:
        return texts
    file = os.path.expanduser(path)
    given = read_recipe(file)
    if not os.path.isfile(file):
        raise UserError(f"{path} must be a regular file, so that a run can tell when it has changed")
    if not given:
        raise UserError(f"{path} is empty; recipes/synthesis/instructions.toml shows what it can hold")
    for table, entries in given.items():
        if table not in texts or not isinstance(entries, dict):
            raise UserError(f"{path}: {table} is not one of the tables [{'], ['.join(texts)}]")
        for key, text in entries.items():
            where, default = f"{path} [{table}] {key}", DEFAULT[table].get(key)
            if default is None:
                raise UserError(f"{where}: unknown key{nearest(key, texts[table])}")
            text = convert(text, str, where)
            if lacking := [word for word in re.findall(_NEEDED, default) if word not in text]:
                raise UserError(f"{where} must hold {' and '.join(lacking)}")
            known = re.findall(_PLACEHOLDER, "".join(DEFAULT[table].values()))
            for word in set(re.findall(_PLACEHOLDER, text)) - set(known):
                if difflib.get_close_matches(word, known, cutoff=0.8):  # other braces are text
                    raise UserError(f"{where}: {word} is not a placeholder{nearest(word, known)}")
            texts[table][key] = text
    return texts
