"""Scrub concepts from pretrained models: the damage, the guard, the fold, the time and the memory.

    python benchmarks/scrubbing.py --data DIR [pos] [models] [gender] [memory]

DIR holds `ewt.parquet` and `winogender/all_sentences.tsv`. See docs/models.md.
"""

import re
import tempfile
import time

import jax
import numpy as np
import pandas as pd
import torch
import transformers
from common import in_new_process, machine, parser, peak_gigabytes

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


def check(model, scrubber, batches):
    """The guard with all edits active, and how far a folded, saved and reloaded model differs."""
    readers = [f"{own[0]}:input" for own in scrubber.readers]
    before = tcr.models.trace(model, batches, readers, held_out=False).scores
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        inputs = next(iter(batches))[0]
        with scrubber.applied(model):
            after = tcr.models.trace(model, batches, readers, held_out=False).scores
            hooked = model(**inputs)[0]
        scrubber.fold(model).save_pretrained(folder)
        gap = (type(model).from_pretrained(folder)(**inputs)[0] - hooked).abs().max()
    print(f"  {len(readers)} sites: R² at least {before.min():.2f}, then at most {after.max():.1e}")
    print(f"  the reloaded fold differs from the hooked model by {gap:.1e}", flush=True)


def pos(folder):
    model, tokenizer = load(GPT2)
    train = running_text(folder, tokenizer, "train", 320)
    test = running_text(folder, tokenizer, "test", 64)
    batches = list(train)
    print(f"Part of speech in {GPT2}: {count(batches):,} tokens fit, {count(test):,} test")
    scrubber, fitting = timed(lambda: tcr.models.scrub(model, batches))
    _, whole = timed(lambda: plain_pass(model, batches))
    _, body = timed(lambda: plain_pass(model.base_model, batches))
    print(
        f"  fitting took {fitting:.0f} s with its moments and solves: {fitting / whole:.2f} plain "
        f"passes, or {fitting / body:.2f} without the language head",
        flush=True,
    )
    found = tcr.models.effects(scrubber, model, test, key=KEY, train=batches)
    print(found)
    mixed = tcr.models.scrub(model, running_text(folder, tokenizer, "train", 320, shuffled=True))
    control = tcr.models.effects(mixed, model, test, key=KEY, attacked=0).scrubbed
    rise = control.loss / found.unedited.loss - 1
    print(f"  shuffled labels: loss {control.loss:.3f}, {rise:+.1%}, KL {control.kl:.3f}")
    check(model, scrubber, batches)


def models(folder):
    for name, kind in [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
        ("distilbert/distilbert-base-uncased", "AutoModelForMaskedLM"),
    ]:
        model, tokenizer = load(name, kind)
        train = list(running_text(folder, tokenizer, "train", 64))
        test = running_text(folder, tokenizer, "test", 24)
        print(f"Part of speech in {name}: {count(train):,} tokens fit, {count(test):,} test")
        scrubber = tcr.models.scrub(model, train)
        mask = tokenizer.mask_token_id if "Masked" in kind else None
        print(tcr.models.effects(scrubber, model, test, key=KEY, mask_token=mask, attacked=0))
        check(model, scrubber, train)

    name = "google/vit-base-patch16-224"
    model, _ = load(name, "AutoModelForImageClassification")
    digits = tcr.data.striped_digits()
    pixels = torch.tensor(digits["features"][:16], dtype=torch.float32).reshape(16, 1, 8, 8)
    pixels = torch.nn.functional.interpolate(pixels / pixels.max(), 224).expand(-1, 3, -1, -1)
    batches = [({"pixel_values": 2 * pixels - 1}, digits["stripes"][:16])]
    print(f"Stripes on 16 enlarged digits in {name}")
    check(model, tcr.models.scrub(model, batches), batches)


def gender(folder):
    """How far the model prefers one pronoun after an occupation, before and after."""
    model, tokenizer = load(GPT2)
    table = pd.read_csv(folder / "winogender/all_sentences.tsv", sep="\t")
    table[["job", "gender"]] = table.sentid.str.split(".", expand=True)[[0, 3]]
    table = table[table.gender != "neutral"]
    pronoun = re.compile(r"(he|she|him|her|his)\b")
    words = [text.split() for text in table.sentence]
    # The concept is known from the pronoun onwards.
    seen = [np.maximum.accumulate([bool(pronoun.match(w)) for w in own]) for own in words]
    labels = [np.where(at, own, None) for at, own in zip(seen, table.gender, strict=True)]
    batches = tcr.models.TextBatches(tokenizer, words, labels, table.job)
    held_out = table.job.isin(sorted(set(table.job))[::3]).to_numpy()
    print(f"Gender in {GPT2}: {(~held_out).sum()} sentences fit, {held_out.sum()} test")
    print(tcr.models.trace(model, batches))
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
    parts = {own.__name__: own for own in (pos, models, gender, memory)}
    arguments = parser(__doc__)
    arguments.add_argument("parts", nargs="*", default=list(parts))
    given = arguments.parse_args()
    print(machine(), f"PyTorch {torch.__version__} on {torch.get_num_threads()} threads")
    for part in given.parts:
        parts[part](given.data)
