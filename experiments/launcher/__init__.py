"""nanosatori SCRIPT [FLAGS]: run a script by its bare name, from any folder.

nanosatori demo                        # the whole method on the built-in task, into runs/demo
nanosatori ppo --help
nanosatori pipeline --config smollm2 --out runs/smollm2   # a recipe that comes with it, by name
nanosatori recipes                     # where those are, to copy and change
torchrun --nproc_per_node=8 -m nanosatori ppo ...
"""

import difflib
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

# A wheel holds this folder as `nanosatori`, with the repository inside it as `source`. Only this
# process puts that on its path, so names such as `model` and `evaluate` stay free for other packages.
HERE = Path(__file__).resolve().parent
ROOT = HERE / "source" if (HERE / "source").is_dir() else HERE.parents[1]
MODULES = {  # by its bare name, each file that has a main()
    path.stem: ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for pattern in ("*.py", "experiments/*.py", "examples/*.py")
    for path in sorted(ROOT.glob(pattern))
    if b"\ndef main(argv" in path.read_bytes()
}


def find_recipe(name: str) -> str:
    """The user's file if there is one; else ours, named as toy, toy.toml or recipes/toy.toml."""
    ours = ROOT / "recipes" / (name.removeprefix("recipes/").removesuffix(".toml") + ".toml")
    return str(ours) if not Path(name).is_file() and ours.is_file() else name


def with_recipes(flags: Sequence[str]) -> list[str]:
    words = [
        part for word in flags for part in (word.split("=", 1) if word.startswith("--config=") else [word])
    ]
    return [
        find_recipe(word) if before == "--config" else word
        for before, word in zip(["", *words], words, strict=False)
    ]


def main(argv: Sequence[str] | None = None) -> None:
    name, *flags = (sys.argv[1:] if argv is None else argv) or ["--help"]
    name = name.removesuffix(".py").removeprefix("experiments.")
    if name in ("-h", "--help"):
        return print(f"{__doc__}\nScripts: {', '.join(MODULES)}")
    if name == "recipes":
        return print(*sorted((ROOT / "recipes").rglob("*.toml")), sep="\n")
    if name == "demo":
        demo = ["--config", str(ROOT / "recipes" / "toy.toml"), "--out", "runs/demo"]
        name, flags = "pipeline", [*demo, *flags]
    if name not in MODULES:
        near = difflib.get_close_matches(name, [*MODULES, "demo", "recipes"], n=1)
        advice = f"did you mean {near[0]}?" if near else "see nanosatori --help"
        print(f"nanosatori: error: no script {name}; {advice}", file=sys.stderr)
        sys.exit(2)
    sys.path.insert(0, str(ROOT))
    sys.argv[0] = f"nanosatori {name}"  # for --help
    importlib.import_module(MODULES[name]).main(with_recipes(flags))
