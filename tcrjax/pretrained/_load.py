"""Load a Hugging Face model without running its own code. PyTorch is imported only then."""

import contextlib
import importlib.util
from collections.abc import Iterable, Iterator
from typing import Any

from tcrjax.erasers import Recipe

# Saved classes that `AutoModel` would swap for one with a decoder, or without the projection.
OWN_CLASSES = "EncoderModel", "Encoder", "WithProjection"
UNLIMITED = 10**9  # tokens


def require_packages(*names: str, extras: str = "embed") -> None:
    for name in names:
        if not importlib.util.find_spec(name):
            raise ValueError(f"This needs {name}. Install it with 'tcrjax[{extras}]'.")


def transformers_library() -> Any:
    require_packages("PIL", "torch", "transformers")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the type depends on which of the model's files is at fault
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise ValueError(
            f"The model {name} cannot be loaded ({cause}). Give --model a Hugging Face name or a "
            "folder, with safetensors weights, that suits the input."
        ) from error


def pretrained(kind: str, name: str, **options: Any) -> Any:
    """What the class `kind` of transformers loads."""
    library = transformers_library()
    with _loading(name):
        return getattr(library, kind).from_pretrained(name, trust_remote_code=False, **options)


def has_modules(name: str) -> bool:
    """Whether sentence-transformers saved it."""
    library = transformers_library()
    try:
        library.utils.cached_file(name, "modules.json")
    except (OSError, ValueError):
        return False
    return True


def sentence_transformer(name: str) -> Any:
    """The model in float32, as that library runs it."""
    transformers_library()
    require_packages("sentence_transformers")
    import torch
    from sentence_transformers import SentenceTransformer

    weights = {"dtype": torch.float32, "use_safetensors": True}
    with _loading(name):
        return SentenceTransformer(name, trust_remote_code=False, model_kwargs=weights)


def configure(model: Any, recipe: Recipe) -> str:
    """Give a sentence model the recipe's pooling and scaling, and return the prefix of its texts.

    Another pooling takes the place of all the model's later modules.
    """
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

    if recipe.pooling:
        if getattr(model[0], "module_output_name", None) != "token_embeddings":
            raise no_tokens_to_pool(recipe.model)
        del model[1:]
        mode = recipe.pooling.replace("last", "lasttoken")
        model.append(Pooling(model[0].get_embedding_dimension(), mode))
        model.truncate_dim = None
    if recipe.normalize is False and isinstance(model[-1], Normalize):
        del model[-1]
    default = model.prompts.get(model.default_prompt_name or "") or ""
    return default if recipe.prefix is None else recipe.prefix


def no_tokens_to_pool(name: str) -> ValueError:
    return ValueError(f"{name} gives one vector, and no tokens to pool. Drop --pooling.")


def load_network(name: str, with_head: bool = False) -> tuple[Any, bool]:
    """The model in float32, and whether its checkpoint has weights for any pooling layer."""
    library = transformers_library()
    import torch

    saved = (pretrained("AutoConfig", name).architectures or [""])[0]
    as_saved = (with_head or saved.endswith(OWN_CLASSES)) and hasattr(library, saved)
    kind = saved if as_saved else "AutoModel"
    model, report = pretrained(
        kind, name, use_safetensors=True, dtype=torch.float32, output_loading_info=True
    )
    require_weights(name, report["missing_keys"])
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    return model.to(device), not report["missing_keys"]


def require_weights(name: str, missing: Iterable[str]) -> None:
    """transformers draws at random whatever a checkpoint lacks."""
    if needed := [key for key in missing if "pooler" not in key and not key.startswith("decoder.")]:
        raise ValueError(f"{name} has no weights for {min(needed)}. Use another --model.")


def require_vocabulary(name: str, tokenizer: Any) -> None:
    """Without its files, transformers builds a tokenizer to which every word is unknown."""
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ValueError(f"{name} has no vocabulary. Save its tokenizer in the same folder.")


def most_positions(model: Any) -> int:
    """The most tokens that a model has positions for. RoBERTa's start after its padding's."""
    count = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    unused = getattr(table, "padding_idx", None)
    return UNLIMITED if count <= 0 else count if unused is None else count - unused - 1


def token_limit(name: str, asked: int | None, usual: int, most: int) -> int:
    """Where texts are cut, for a model that reads at `most` so many tokens."""
    if asked and asked > most:
        raise ValueError(f"{name} reads at most {most} tokens. Lower --max-tokens.")
    return asked or min(usual, most)
