"""How well sources are aligned on held-out rows, and how fast beside harmonypy.

The folder holds `pbmc.npz` (features, donor, harmony) and `ntrex_mbert.npz` (features, language,
sentence, split). harmonypy is only run, as a peer, and comes with the extra `bench`.
"""

import time
import tracemalloc
from collections import Counter, defaultdict

import harmonypy
import jax
import numpy as np
import pandas as pd
from common import in_new_process, machine, parser
from sklearn.cluster import KMeans
from sklearn.neighbors import kneighbors_graph

import tcrjax as tcr
from tcrjax.erasers import align
from tcrjax.judging import Judge

PARTS = "cells", "languages", "private", "speed"


def harmony(rows, classes, seed=0):
    labels = pd.DataFrame({"source": classes.astype(str)})
    found = harmonypy.run_harmony(rows, labels, "source", verbose=False, random_state=seed).Z_corr
    return np.asarray(found if found.shape == rows.shape else found.T)


def halves(count, seed):
    return np.where(np.random.default_rng(seed).permutation(count) % 2, "train", "test")


def edits(rows, classes, split, seed, choices):
    """Each method's edit of all rows. None of them is fitted on a test row."""
    key, fitting = jax.random.key(seed), split != "test"
    known = rows[fitting], classes[fitting]
    found = tcr.fit("align", rows, classes, split=split, key=key)
    choices[str(found.settings)] += 1
    return {
        "unedited": rows,
        "leace": np.asarray(tcr.erasers.leace(*known)(rows)),
        "erasers.align": np.asarray(align(*known, key=key)(rows, classes)),
        'fit("align")': np.asarray(found.eraser(rows, classes)),
    }


def show(title, table, choices):
    print(f"\n{title}: the mean over seeds, and their range")
    for name, runs in table.items():
        columns = 100 * np.array(runs).T
        cells = (f"{own.mean():5.1f} ({own.min():.1f} to {own.max():.1f})" for own in columns)
        print(f"  {name:28}", *cells, sep="  ")
    print("  Chosen:", dict(choices), flush=True)


def cells(data, seeds):
    rows, donor = data["features"].astype(np.float32), data["donor"]
    table, choices = defaultdict(list), Counter()
    for seed in seeds:
        split = halves(len(rows), seed)
        judge = Judge(rows, donor, split=split, attack=False)
        published = {"Harmony, fitted on all rows": data["harmony"]}
        for name, edited in (edits(rows, donor, split, seed, choices) | published).items():
            card = judge.scorecard(edited)
            table[name].append((card.mixing["concept"], card.neighbours))
    show(f"PBMC, mixing and neighbours kept among {card.searched} rows", table, choices)


def languages(data, seeds):
    rows, language = data["features"].astype(np.float32), data["language"]
    split, sentence = data["split"], data["sentence"]
    judge = Judge(rows, language, split=split, pairs=sentence, attack=False)
    table, choices = defaultdict(list), Counter()
    for seed in seeds:
        found = edits(rows, language, split, seed, choices)
        # Here the fit has each sentence in only one language.
        kept = np.random.default_rng(seed).choice(np.unique(language), sentence.max() + 1)
        some = (split == "test") | (kept[sentence] == language)
        own = rows[some], language[some]
        eraser = tcr.fit("align", *own, split=split[some], key=jax.random.key(seed)).eraser
        found["the same, no translations"] = eraser(rows, language)
        for name, edited in found.items():
            if name not in ("unedited", "leace") or name not in table:
                card = judge.scorecard(edited)
                table[name].append((card.recall, card.neighbours, card.mixing["concept"]))
    show(f"NTREX, recall, neighbours kept and mixing among {card.searched} rows", table, choices)


def planted(seed, distance, count=3000, width=20):
    """Three sources in five clusters of unit variance, of which the first source alone has one."""
    random = np.random.default_rng(seed)
    source = random.integers(0, 3, count)
    cluster = random.integers(0, 4 + (source == 0))
    centres, shifts, offsets = (
        random.normal(size=(*shape, width)) * apart / np.sqrt(2 * width)
        for shape, apart in [((5,), distance), ((3,), 4), ((3, 5), 3)]
    )
    rows = centres[cluster] + shifts[source] + offsets[source, cluster]
    return (rows + random.normal(size=rows.shape)).astype(np.float32), source, cluster == 4


def withheld(data, seed):
    """PBMC, with one of five groups of cells taken from all but the largest donor."""
    group = KMeans(5, n_init=3, random_state=0).fit_predict(data["harmony"]) == seed % 5
    donor = data["donor"]
    kept = ~group | (donor == Counter(donor).most_common(1)[0][0])
    return data["features"][kept].astype(np.float32), donor[kept], group[kept]


def private(data, seeds):
    for title, make in {
        "Clusters about 12 apart": lambda seed: planted(seed, 12),
        "Clusters about 8 apart": lambda seed: planted(seed, 8),
        "PBMC less a group": lambda seed: withheld(data, seed),
    }.items():
        table, choices = defaultdict(list), Counter()
        for seed in seeds:
            rows, source, alone = make(seed)
            split = halves(len(rows), seed)
            test = split == "test"
            rest = Judge(rows[test & ~alone], source[test & ~alone], attack=False)
            peer = {"harmonypy, fitted on all rows": harmony(rows, source, seed)}
            for name, edited in (edits(rows, source, split, seed, choices) | peer).items():
                own = (kneighbors_graph(edited[test], 10) @ alone[test])[alone[test]].mean() / 10
                table[name].append((own, rest.scorecard(edited[test & ~alone]).mixing["concept"]))
        show(f"{title}, the private cluster's own neighbours and the rest's mixing", table, choices)


def ours(rows, classes):
    return np.asarray(align(rows, classes, key=jax.random.key(0))(rows, classes))


def cpu_seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def speed(data):
    rows, donor = data["features"].astype(np.float32), data["donor"]
    runs = [[cpu_seconds(own, rows, donor) for own in (ours, harmony)] for _ in range(6)]
    print("\nCPU seconds to fit and edit, ours and harmonypy's")
    print("  PBMC, warm:", np.median(runs[1:], axis=0).round(3))

    def enlarged(count):
        random = np.random.default_rng(0)
        drawn = random.integers(0, len(rows), count)
        noise = 0.2 * rows.std(axis=0) * random.standard_normal((count, rows.shape[1]), np.float32)
        return rows[drawn] + noise, donor[drawn]

    cold = [in_new_process(cpu_seconds, own, *enlarged(100_000)) for own in (ours, harmony)]
    print("  100,000 rows, the first call in a new process:", np.round(cold, 2))
    for count in (50_000, 100_000, 200_000):
        large = enlarged(count)
        tracemalloc.start()
        ours(*large)
        print(
            f"  Our peak memory on {count:,} rows: {tracemalloc.get_traced_memory()[1] >> 20} MiB"
        )
        tracemalloc.stop()
    for count in (1600, 20_000):
        wide = np.random.default_rng(0).standard_normal((2, count, 768), np.float32)
        search = Judge(wide[0], np.arange(count) % 2, attack=False).neighbours
        edited = wide[1][search.rows]
        steps = (getattr, search, "before"), (search.after, edited), (search.scatter, edited)
        spent = sum(cpu_seconds(*step) for step in steps)
        print(f"  The scorecard's neighbours, on {count:,} test rows of width 768: {spent:.2f}")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--seeds", type=int, default=5)
    options.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = options.parse_args()
    print(machine())
    seeds, pbmc = range(arguments.seeds), dict(np.load(arguments.data / "pbmc.npz"))
    if "cells" in arguments.parts:
        cells(pbmc, seeds)
    if "languages" in arguments.parts:
        languages(dict(np.load(arguments.data / "ntrex_mbert.npz")), seeds)
    if "private" in arguments.parts:
        private(pbmc, seeds)
    if "speed" in arguments.parts:
        speed(pbmc)
