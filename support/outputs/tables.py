"""The entries of an evaluation's results.json, as rows of a table."""

from collections.abc import Mapping
from typing import Any

from support.metrics import mean, table

MATHS = ("gsm8k", "math500", "olympiadbench", "amc23", "aime24")
PAPER_MODELS = {"satori": "paper: Satori", "round2": "paper: round 2"}


def rejected_shares(counts: Mapping[str, Any]) -> dict[str, float]:
    """The share of wrong attempts that were rejected, and of right ones, if there were any."""
    met = {k: counts.get(f"{k}_rejected", 0) + counts.get(f"{k}_kept", 0) for k in ("wrong", "right")}
    return {kind: counts[f"{kind}_rejected"] / total for kind, total in met.items() if total}


def table_row(name: str, result: dict[str, Any]) -> dict[str, str]:
    row = {
        "data": name,
        "n": str(result["n"]),
        "accuracy": f"{result['accuracy']:.1%}",
        "95% interval": "{:.1%}-{:.1%}".format(*result["interval"]),
        "tokens": "-" if result["mean_tokens"] is None else f"{result['mean_tokens']:.0f}",
        "wrong>right": str(result["wrong_to_right"]),
        "right>wrong": str(result["right_to_wrong"]),
        "cut off": f"{result['cut_off']:.1%}",
    }
    score = result.get("mean_score", result["accuracy"])  # version 0.1.0 had no partial credit
    if result["no_box"] < 1 or not score:  # a verifier may want no box
        row["no box"] = f"{result['no_box']:.1%}"
    if score != result["accuracy"]:
        row["mean score"] = f"{score:.3f}"
    if (k := max(result["pass_at"], key=int)) != "1":
        row[f"pass@{k}"] = f"{result['pass_at'][k]:.1%}"
    for kind, share in rejected_shares(result.get("checks", {})).items():
        row[f"{kind} rejected"] = f"{share:.0%}"
    row |= {key.replace("_", " "): str(result[key]) for key in ("over_limit", "overlap") if result.get(key)}
    return row | {
        title: f"{result['paper'][key]:.1%}" for key, title in PAPER_MODELS.items() if "paper" in result
    }


def results_table(results: dict[str, dict[str, Any]]) -> str:
    """With the paper's mean over its five maths benchmarks, if all are here and whole."""
    rows = [table_row(name, result) for name, result in results.items()]
    maths = [results[name] for name in MATHS if "paper" in results.get(name, {})]
    if len(maths) == len(MATHS):
        theirs = {title: f"{mean(r['paper'][key] for r in maths):.1%}" for key, title in PAPER_MODELS.items()}
        rows.append({"data": "maths mean", "accuracy": f"{mean(r['accuracy'] for r in maths):.1%}"} | theirs)
    return table(rows)
