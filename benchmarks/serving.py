"""From texts to a served encoder in three commands: is it the one that was judged?

    python benchmarks/serving.py --data DIR [NAME ...] [--texts N] [--methods leace blur]

DIR holds `ewt.parquet`. The concept is whether a sentence is from a review. See docs/export.md.
"""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import machine, parser

from tcrjax.cli import main

ENCODERS = {
    "all-MiniLM-L6-v2": ["--model", "sentence-transformers/all-MiniLM-L6-v2"],
    "e5-small-v2": ["--model", "intfloat/e5-small-v2", "--prefix", "query: "],
    "distilgpt2": ["--model", "distilbert/distilgpt2"],
}
METHODS, CONCEPT = ("leace", "blur"), ("--concept", "review")
SHARES = {"train": 8 / 15, "val": 1 / 15, "test": 6 / 15}  # in each, half are from reviews
AGAIN = 100  # texts that are also encoded in other batches

SERVER = f"""
import sys
sys.modules.update(jax=None, tcrjax=None)
import numpy as np, pandas as pd
from sentence_transformers import SentenceTransformer

texts = pd.read_parquet("texts.parquet").text.tolist()
for method in sys.argv[1:]:
    model = SentenceTransformer(f"{{method}}/encoder", trust_remote_code=method == "blur")
    np.save(f"{{method}}/served.npy", model.encode(texts))
    np.save(f"{{method}}/again.npy", model.encode(texts[:{AGAIN}], batch_size=3))
"""


def command(*words):
    """What a command prints as JSON. In this process, its libraries are imported only once."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([*map(str, words), "--json", "--overwrite"])
    return json.loads(printed.getvalue())


def short_texts(folder, count):
    table = pd.read_parquet(folder / "ewt.parquet").drop_duplicates("text")
    table = table[table.words.map(len).between(4, 14)]
    table = table.assign(review=table.genre == "reviews")
    parts = [
        table[table.split == split].groupby("review").sample(frac=1, random_state=0)
        .groupby("review").head(round(share * count / 2))
        for split, share in SHARES.items()
    ]  # fmt: skip
    return pd.concat(parts).sample(frac=1, random_state=0)[["text", "review", "split"]]


def export(rows, folder, method):
    """The second and the third command. It returns what `erase` found."""
    erased, to = folder / "erased", ["--to", "sentence-transformers"]
    fitted = command("erase", rows, *CONCEPT, "--method", method, "--out", erased)
    command("export", erased, *to, "--with-secret", "--out", folder / "encoder")
    return fitted


def compare(rows, folder, fitted):
    """One line of the table."""
    command("apply", folder / "erased", rows, "--out", folder / "judged.npy")
    edited = ["--edited", folder / "served.npy"]
    checked = command("check", rows, *edited, *CONCEPT, "--out", folder / "checked")
    judged, served, again = (
        np.load(folder / f"{name}.npy").astype(float) for name in ("judged", "served", "again")
    )
    lengths = np.linalg.norm(again, axis=1) * np.linalg.norm(served[:AGAIN], axis=1)
    cosine = ((again * served[:AGAIN]).sum(axis=1) / lengths).min()
    verdicts = (
        f"{own['verdicts']['review']}, {own['strongest_leakage']['review']:.1%}"
        for own in (fitted, checked)
    )
    figures = np.abs(judged).max(), np.abs(served - judged).max(), 1 - cosine
    return [*(f"{figure:.2g}" for figure in figures), *verdicts]


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("encoders", nargs="*", metavar="NAME", default=list(ENCODERS))
    arguments.add_argument("--methods", nargs="+", default=METHODS)
    arguments.add_argument("--texts", type=int, default=1500)
    given = arguments.parse_args()
    texts = short_texts(given.data, given.texts)
    print(machine(), texts.split.value_counts().to_dict(), sep="\n")
    print("| Encoder | Method | Largest value | Difference | 1 - cosine | `erase` | `check` |")
    for name in given.encoders:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            texts.to_parquet(source := folder / "texts.parquet", index=False)
            command("embed", source, *ENCODERS[name], "--out", rows := folder / "rows.parquet")
            fitted = {method: export(rows, folder / method, method) for method in given.methods}
            subprocess.run([sys.executable, "-c", SERVER, *fitted], check=True, cwd=folder)
            for method in fitted:
                cells = name, method, *compare(rows, folder / method, fitted[method])
                print("|", " | ".join(cells), "|", flush=True)
