import json
import shutil
import string
from typing import NamedTuple

import numpy as np
import pytest

from tcrjax.cli import main
from tests.rows import correlated


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        """The summary, of a command whose status is 1 just when its answer is no."""
        assert self.status in (0, 1), self.err
        summary = json.loads(self.out)
        unproven = "edited" in summary and set(summary["verdicts"].values()) != {"removed"}
        assert self.status == bool(unproven or (summary.get("auto") and not summary["met"]))
        return summary


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command line in a fresh folder that holds `rows.npz`."""
    monkeypatch.chdir(tmp_path)
    np.savez("rows.npz", **correlated()._asdict())

    def run(line, *more):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *more])
        return Result(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def library():
    import torch
    import transformers

    torch.manual_seed(0)
    with torch.no_grad():
        yield transformers


@pytest.fixture
def build(library, run):
    """Save a model as `model`, with a tokenizer of letters and a processor of 16 × 16 images."""
    from tokenizers import Tokenizer, models, processors

    def build(kind, settings, template="<s> $A </s>", **options):
        shutil.rmtree("model", ignore_errors=True)
        kind = getattr(library, kind)
        model = kind(kind.config_class(**settings), **options).eval()
        letters = ["<s>", "<pad>", "<unk>", "</s>", *string.ascii_letters, " ", "."]
        core = Tokenizer(models.BPE({c: i for i, c in enumerate(letters)}, [], unk_token="<unk>"))
        core.post_processor = processors.TemplateProcessing(
            template, special_tokens=[("<s>", 0), ("</s>", 3)]
        )
        special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
        special |= {} if template == "$A" else {"pad_token": "<pad>"}
        library.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained("model")
        model.save_pretrained("model")
        library.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("model")
        return model

    return build
