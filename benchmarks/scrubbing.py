"""Scrub concepts from pretrained models: the damage, the guard, the fold, the time and the memory.

    python benchmarks/scrubbing.py --data DIR [PART ...]

The parts are memory, speed, pos, models, images, gender and templates.
DIR holds `ewt.parquet` and `winogender/all_sentences.tsv`. See docs/models.md.
"""

import copy
import re
import tempfile
import time

import jax
import numpy as np
import pandas as pd
import torch
import transformers
from common import in_new_process, machine, parser, peak_gigabytes
from sklearn.datasets import load_sample_images

import tcrjax as tcr

GPT2, KEY, WINDOW = "distilbert/distilgpt2", jax.random.key(0), 128


def load(name, kind="AutoModelForCausalLM"):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    return model, "Image" in kind or transformers.AutoTokenizer.from_pretrained(name)


def running_text(folder, tokenizer, split, windows, shuffled=False):
    """A seeded sample of windows, each of as many whole sentences of a document as fit."""
    table = pd.read_parquet(folder / "ewt.parquet").query("split == @split")
    found = []
    for document, sentences in table.groupby("document", sort=False):
        room = 0
        for words, tags in zip(sentences.words, sentences.upos, strict=True):
            size = len(tokenizer(" " + " ".join(words), verbose=False)["input_ids"])
            if size > room:
                found.append(([], [], document))
                room = WINDOW
            found[-1][0].extend(words), found[-1][1].extend(tags)
            room -= size
    random = np.random.default_rng(0)
    words, tags, documents = zip(
        *(found[i] for i in random.permutation(len(found))[:windows]), strict=True
    )
    if shuffled:
        mixed = random.permutation(np.concatenate(tags))
        tags = np.split(mixed, np.cumsum([len(own) for own in tags])[:-1])
    return tcr.models.TextBatches(tokenizer, words, tags, documents, batch_size=8)


def count(batches):
    return sum(int(inputs["attention_mask"].sum()) for inputs, *_ in batches)


def timed(function):
    """The result, and the processor's time, which other programs disturb less than the clock's."""
    start = time.process_time()
    return function(), time.process_time() - start


@torch.no_grad()
def plain_pass(model, batches):
    for inputs, *_ in batches:
        model(**inputs, use_cache=False)


@torch.no_grad()
def rounding(model, inputs):
    """How far the stock model's logits are from its own in float64."""
    return (copy.deepcopy(model).double()(**inputs)[0] - model(**inputs)[0]).abs().max()


@torch.no_grad()
def check(model, scrubber, batches):
    """The guard with all edits active, and how far a folded, saved and reloaded model differs."""
    readers, inputs = [f"{own[0]}:input" for own in scrubber.readers], batches[0][0]
    with scrubber.only([]).applied(model):
        unedited = model(**inputs)[0]
    with scrubber.applied(model):
        left = tcr.models.trace(
            model, batches, readers, pooling="none", held_out=False
        ).scores.max()
        hooked = model(**inputs)[0]
    with tempfile.TemporaryDirectory() as folder:
        scrubber.fold(model).save_pretrained(folder)
        gap = (type(model).from_pretrained(folder)(**inputs)[0] - hooked).abs().max()
    print(f"  R² at {len(readers)} sites, with all edits active: at most {left:.1e}")
    print(f"  with no edit, logits are the stock ones: {unedited.equal(model(**inputs)[0])}")
    print(f"  the reloaded fold differs by {gap:.1e}; rounding gives {rounding(model, inputs):.1e}")


def pos(folder):
    model, tokenizer = load(GPT2)
    train = list(running_text(folder, tokenizer, "train", 300))
    test = running_text(folder, tokenizer, "test", 56)
    print(f"Part of speech in {GPT2}: {count(train):,} tokens fit, {count(test):,} test")
    scrubber = tcr.models.scrub(model, train)
    print(tcr.models.effects(scrubber, model, test, key=KEY, train=train), flush=True)
    mixed = tcr.models.scrub(model, running_text(folder, tokenizer, "train", 300, shuffled=True))
    found = tcr.models.effects(mixed, model, test, attacked=0)
    (loss, kl, _), base = found.scrubbed, found.unedited.loss
    print(f"  shuffled labels: loss {loss:.3f}, {loss / base - 1:+.1%}, KL {kl:.3f}", flush=True)
    check(model, scrubber, train)


def speed(folder):
    model, tokenizer = load(GPT2)
    train = list(running_text(folder, tokenizer, "train", 48))
    tcr.models.scrub(model, train[:1], ["transformer.h.0.ln_1"])  # loads the code and the weights
    _, plain = timed(lambda: plain_pass(model, train))
    _, fitting = timed(lambda: tcr.models.scrub(model, train))
    print(
        f"Scrubbing {GPT2} on {count(train):,} tokens, with its check, takes {fitting:.1f} s: "
        f"{fitting / plain:.2f} forward passes",
        flush=True,
    )


def models(folder):
    for name, kind in [
        ("EleutherAI/pythia-70m", "AutoModelForCausalLM"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
        ("distilbert/distilbert-base-uncased", "AutoModelForMaskedLM"),
    ]:
        model, tokenizer = load(name, kind)
        train = list(running_text(folder, tokenizer, "train", 64))
        test = running_text(folder, tokenizer, "test", 16)
        print(f"Part of speech in {name}: {count(train):,} tokens fit, {count(test):,} test")
        scrubber = tcr.models.scrub(model, train)
        mask = tokenizer.mask_token_id if "Masked" in kind else None
        print(tcr.models.effects(scrubber, model, test, key=KEY, mask_token=mask, attacked=0))
        check(model, scrubber, train)


def images(_):
    name = "google/vit-base-patch16-224"
    model, _ = load(name, "AutoModelForImageClassification")
    photographs = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2)
    crops = [photographs[..., y : y + 224, x : x + 224] for y in (0, 200) for x in (0, 400)]
    batches = [({"pixel_values": torch.cat(crops) / 127.5 - 1}, np.arange(8) % 2)]
    print(f"Which of two photographs 8 crops are from, in {name}")
    check(model, tcr.models.scrub(model, batches), batches)


def winogender(folder):
    table = pd.read_csv(folder / "winogender/all_sentences.tsv", sep="\t")
    table[["job", "gender"]] = table.sentid.str.split(".", expand=True)[[0, 3]]
    return table[table.gender != "neutral"]


def gender(folder):
    """Whether the model carries a pronoun's gender into the next sentence, before and after."""
    model, tokenizer = load(GPT2)
    table = winogender(folder)
    pronoun = re.compile(r"(he|she|him|her|his)\b")
    words = [text.split() for text in table.sentence]
    # The concept is known from the pronoun onwards.
    seen = [np.maximum.accumulate([bool(pronoun.match(w)) for w in own]) for own in words]
    labels = [np.where(at, own, None) for at, own in zip(seen, table.gender, strict=True)]
    batches = tcr.models.TextBatches(tokenizer, words, labels, table.job)
    held_out = table.job.isin(sorted(set(table.job))[::3]).to_numpy()
    print(f"Gender in {GPT2}: {(~held_out).sum()} sentences fit, {held_out.sum()} test")
    scrubber = tcr.models.scrub(model, batches[~held_out])
    print(tcr.models.effects(scrubber, model, batches[held_out], key=KEY))

    he, she = (tokenizer(word)["input_ids"][0] for word in (" He", " She"))
    prose = running_text(folder, tokenizer, "test", 16)

    @torch.no_grad()
    def agreement():
        """How often the next sentence's likelier pronoun is the last one's."""
        last = [
            model(**tokenizer(own, return_tensors="pt")).logits[0, -1]
            for own in table.sentence[held_out]
        ]
        return np.mean([own[she] > own[he] for own in last] == (table.gender[held_out] == "female"))

    for title, own in [
        ("none", scrubber.only([])),
        ("scrubbed", scrubber),
        ("random", scrubber.control(KEY)),
    ]:
        with own.applied(model):
            print(f"  {title}: the next pronoun agrees in {agreement():.0%}")
    print("On EWT,", tcr.models.effects(scrubber, model, prose, key=KEY, attacked=0))


def templates(folder):
    """Meaningless labels on narrow texts: what their erasure costs on prose."""
    model, tokenizer = load(GPT2)
    texts, prose = winogender(folder).sentence[::2], running_text(folder, tokenizer, "test", 8)
    labels = np.random.default_rng(0).integers(2, size=len(texts))
    batches = tcr.models.TextBatches(tokenizer, texts, labels)
    print(f"Random labels on {len(texts)} Winogender sentences, and the perplexity of EWT")
    for options in ({"shrinkage": None, "max_norm": None}, {}):
        scrubber = tcr.models.scrub(model, batches, **options)
        found = tcr.models.effects(scrubber, model, prose, key=KEY, attacked=0)
        base, own, random = np.exp([found.unedited, found.scrubbed, found.same_rank])[:, 0]
        print(f"  {options or 'defaults'}: from {base:.0f} to {own:.0f}; random {random:.0f}")


def _peak(folder, windows):
    model, tokenizer = load("sentence-transformers/all-MiniLM-L6-v2", "AutoModel")
    batches = running_text(folder, tokenizer, "train", windows)
    sites = [f"encoder.layer.{layer}" for layer in (0, 1)]
    tcr.models.scrub(model, batches, sites, cache=2**24)
    return count(batches), peak_gigabytes()


def memory(folder):
    for windows in (150, 2400):
        tokens, peak = in_new_process(_peak, folder, windows)
        stream = tokens * 384 * 4 / 1e9
        print(f"{tokens:,} tokens, a stream of {stream:.2f} GB, a 16 MiB cache: peak {peak:.2f} GB")


if __name__ == "__main__":
    # A new process inherits its parent's peak, so `memory` goes first.
    parts = {own.__name__: own for own in (memory, speed, pos, models, images, gender, templates)}
    arguments = parser(__doc__)
    arguments.add_argument("parts", nargs="*", default=list(parts))
    given = arguments.parse_args()
    print(machine(), f"PyTorch {torch.__version__} on {torch.get_num_threads()} threads")
    for part in sorted(given.parts, key=list(parts).index):
        parts[part](given.data)
