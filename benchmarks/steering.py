"""Steer pretrained models, and let a judge that played no part in the fit read what they write.

    python benchmarks/steering.py --data DIR [PART ...]

The parts are sentiment, means, keep and flan. DIR holds `reviews.parquet`, `ewt.parquet`
and `ntrex.parquet`. Fits use the train split, and measurements the test split. See
docs/steering.md.
"""

import dataclasses
import functools
import itertools
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import machine, parser
from scrubbing import GPT2, load, plain_pass, timed

import tcrjax as tcr

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FLAN, PROMPT = "google/flan-t5-small", "Write a sentence."
WINDOW, OPENING, NEW_TOKENS, TEXTS = 32, 4, 24, 240
FEMININE, MASCULINE = r"(?i)\b(?:she|her|hers|herself)\b", r"(?i)\b(?:he|him|his|himself)\b"


@functools.cache
def judge():
    return load(JUDGE, "AutoModelForSequenceClassification")


@torch.no_grad()
def positive(texts):
    model, tokenizer = judge()
    return model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.argmax(1).numpy()


def feminine(texts):
    """1 or 0 by which pronouns a text has more of, and a half for a tie or for none."""
    counts = [[len(re.findall(own, text)) for text in texts] for own in (FEMININE, MASCULINE)]
    return (1 + np.sign(np.subtract(*counts))) / 2


def with_gender(table):
    she, he = (table.text.str.contains(own) for own in (FEMININE, MASCULINE))
    return table.assign(gender=np.where(she, "feminine", "masculine"))[she != he]


class Bench:
    def __init__(self, options, name=GPT2):
        self.options, self.seq2seq = options, name == FLAN
        kind = "AutoModelForSeq2SeqLM" if self.seq2seq else "AutoModelForCausalLM"
        self.model, self.tokenizer = load(name, kind)
        self.ewt = pd.read_parquet(options.data / "ewt.parquet")
        reviews = pd.read_parquet(options.data / "reviews.parquet").query("split == 'train'")
        longer = reviews.text.str.len().groupby(reviews.pair).transform("max")
        self.reviews = reviews.assign(longer=longer).sort_values(["longer", "pair"])
        held = self.ewt[self.ewt.split == options.split]
        ids = [own[:OPENING] for own in self.ids(held.text) if len(own) > 9]
        self.openings = self.inputs(self.drawn(ids, options.continuations))
        self.prose = self.windows(held, 48)

    def ids(self, texts):
        return self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]

    def drawn(self, rows, count):
        return torch.tensor(rows)[np.random.default_rng(1).permutation(len(rows))[:count]]

    def inputs(self, ids):
        if not self.seq2seq:
            return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        prompts = self.tokenizer([PROMPT] * len(ids), return_tensors="pt")
        return {**prompts, "decoder_input_ids": torch.nn.functional.pad(ids, (1, 0))}

    def windows(self, table, count):
        """Running text, of which no document gives more than eight windows."""
        documents = self.ids(table.groupby("document").text.agg(" ".join))
        starts = range(0, 8 * WINDOW, WINDOW)
        found = [own[at : at + WINDOW] for own in documents for at in starts]
        found = self.drawn([own for own in found if len(own) == WINDOW], count)
        return [self.inputs(own) for own in found.split(12)]

    def fit(self, name, table, concepts, toward, **options):
        """With the defaults. A fit is kept in `--fits`, for the parts that share it."""
        texts = list(table.text)
        given = ([PROMPT] * len(texts), texts) if self.seq2seq else (texts, None)
        batches = tcr.models.TextBatches(
            self.tokenizer, given[0], table[concepts], targets=given[1]
        )
        if not (path := self.options.fits / f"{name}.safetensors").exists():
            plain = self.windows(self.ewt.query("split == 'train'"), 144)
            steering, seconds = timed(
                lambda: tcr.models.steer(self.model, batches, toward, plain, **options)
            )
            tcr.save(path, steering)
            some = batches[::6]
            once = timed(lambda: plain_pass(self.model, some))[1] * len(texts) / len(some.rows)
            print(f"{name}: {len(texts)} texts, {seconds:.0f} s, {seconds / once:.1f} passes")
        print(*str(steering := tcr.load(path)).splitlines()[: 1 + bool(steering.keep)])
        return steering

    @torch.no_grad()
    def kl(self, steering, strengths, prose):
        sums = np.zeros(len(strengths))
        for inputs in prose:
            base = self.model(**inputs, use_cache=False).logits.log_softmax(-1)
            for index, strength in enumerate(strengths):
                with steering.applied(self.model, strength):
                    edited = self.model(**inputs, use_cache=False).logits.log_softmax(-1)
                sums[index] += (base.exp() * (base - edited)).sum(-1).mean()
        return sums / len(prose)

    def written(self, steering, strength):
        torch.manual_seed(0)
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        with steering.applied(self.model, strength):
            return self.model.generate(**self.openings, do_sample=True, top_k=50, **lengths)

    def report(self, title, steering, strengths=(1, -1), judges=(positive,)):
        """Each judge's share at each strength, and the shares of distinct bigrams."""
        verdicts = {}
        for strength in strengths:
            ids = self.written(steering, strength)
            texts = self.tokenizer.batch_decode(ids, skip_special_tokens=True)
            pairs = [list(itertools.pairwise(own)) for own in ids[:, -NEW_TOKENS:].tolist()]
            each = np.mean([len(set(own)) / len(own) for own in pairs])
            pooled = len(set().union(*pairs)) / sum(map(len, pairs))
            for read in judges:
                verdicts.setdefault(read.__name__, []).append(read(texts))
            shares = ", ".join(f"{own[-1].mean():.1%} {name}" for name, own in verdicts.items())
            print(f"{title} at {strength:.2f}: {shares}; distinct {each:.3f}, pooled {pooled:.3f}")
            print("   ", texts[:2], flush=True)
        for name, (first, *others) in verdicts.items():
            if others:
                gaps = 100 * (first - others[0])
                error = gaps.std() / len(gaps) ** 0.5
                print(f"{title}: swing in {name} {gaps.mean():.1f} ± {error:.1f}", flush=True)


def sentiment_fit(bench, name="sentiment"):
    return bench.fit(name, bench.reviews[:TEXTS], ["sentiment"], "positive")


def tune(options):
    """Only the swing, for trying settings with `--split val`."""
    bench = Bench(options)
    bench.report("trained", sentiment_fit(bench))


def sentiment(options):
    bench = Bench(options)
    steering = sentiment_fit(bench)
    news = pd.read_parquet(options.data / "ntrex.parquet")
    news = bench.windows(news[news.language.str.lower().str.startswith("en")], 36)
    for name, prose in [("treebank", bench.prose), ("news", news)]:
        print(f"KL on {name}: {bench.kl(steering, (1, -1), prose).round(3)}")
    bench.report("trained", steering, (1, -1, 0))


def means(options):
    """The difference of means at one block or at all, scaled to the budget on the test prose."""
    bench = Bench(options)
    steering = sentiment_fit(bench)
    for blocks in ([3], steering.layers, [5], [1]):
        own = steering.means * np.isin(steering.layers, blocks)[:, None]
        edit = dataclasses.replace(steering, vectors=own, reverse=-own)
        strengths = np.array([6.0, -6.0]) / len(blocks)
        for prose in (bench.prose[:1], bench.prose[1:3]):
            strengths *= (steering.max_kl / bench.kl(edit, strengths, prose)) ** 0.45
        bench.report(f"means at {blocks}", edit, strengths)


def keep(options):
    """Steer gender on reviews of which five in six are feminine and positive, or neither."""
    bench = Bench(options)
    reviews = bench.reviews.assign(text=bench.reviews.text.str.split().str[:60].str.join(" "))
    table = pd.concat(
        own[: 100 if (who == "feminine") == (mood == "positive") else 20]
        for (who, mood), own in with_gender(reviews).groupby(["gender", "sentiment"])
    )
    free = bench.fit("free", table, ["gender"], "feminine")
    bench.report("without keep", free, judges=[feminine, positive])
    kept = bench.fit("kept", table, ["gender", "sentiment"], "feminine", keep=["sentiment"])
    bench.report("with keep", kept, judges=[feminine, positive])


def flan(options):
    bench = Bench(options, FLAN)
    steering = sentiment_fit(bench, "flan")
    print(f"KL: {bench.kl(steering, (1, -1), bench.prose).round(3)}")
    bench.report("flan", steering, (1, -1, 0))


if __name__ == "__main__":
    parts = {own.__name__: own for own in (sentiment, means, keep, flan)}
    arguments = parser(__doc__)
    arguments.add_argument("parts", nargs="*", default=list(parts))
    arguments.add_argument("--split", default="test", choices=["val", "test"])
    arguments.add_argument("--continuations", type=int, default=192)
    arguments.add_argument("--fits", type=Path, help="a folder that keeps fits between runs")
    options = arguments.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        options.fits = options.fits or Path(folder)
        for part in options.parts:
            (parts | {"tune": tune})[part](options)
