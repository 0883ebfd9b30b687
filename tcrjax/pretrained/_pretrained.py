"""Load a Hugging Face model without running its own code. PyTorch is imported only then."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

# Saved classes that `AutoModel` would swap for one with a decoder, or without the projection.
OWN_CLASSES = "EncoderModel", "Encoder", "WithProjection"


def transformers_library() -> Any:
    try:
        import PIL  # noqa: F401
        import torch  # noqa: F401
        import transformers
    except ImportError as error:
        raise missing_extra(error) from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def missing_extra(error: ImportError) -> ValueError:
    return ValueError(f"This needs {error.name}. Install tcrjax with its extra: 'tcrjax[embed]'.")


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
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
    with loading(name):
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
    try:
        import torch
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise missing_extra(error) from error
    weights = {"dtype": torch.float32, "use_safetensors": True}
    with loading(name):
        return SentenceTransformer(name, trust_remote_code=False, model_kwargs=weights)


def repool(model: Any, name: str, pooling: str | None, normalize: bool | None) -> None:
    """Give a sentence model another pooling in place of all its later modules, or no scaling."""
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

    if pooling:
        if getattr(model[0], "module_output_name", None) != "token_embeddings":
            raise ValueError(f"{name} gives one vector, and no tokens to pool. Drop --pooling.")
        del model[1:]
        mode = pooling.replace("last", "lasttoken")
        model.append(Pooling(model[0].get_embedding_dimension(), mode))
        model.truncate_dim = None
    if normalize is False and isinstance(model[-1], Normalize):
        del model[-1]


def frozen_encoder(name: str) -> tuple[Any, bool]:
    """The model in float32, and whether its checkpoint has weights for any pooling layer."""
    library = transformers_library()
    import torch

    saved = (pretrained("AutoConfig", name).architectures or [""])[0]
    kind = saved if saved.endswith(OWN_CLASSES) and hasattr(library, saved) else "AutoModel"
    model, report = pretrained(
        kind, name, use_safetensors=True, dtype=torch.float32, output_loading_info=True
    )
    require_weights(name, report["missing_keys"])
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    return model.requires_grad_(False).to(device), not report["missing_keys"]


def require_weights(name: str, missing: Iterable[str]) -> None:
    """transformers draws at random whatever a checkpoint lacks."""
    if needed := [key for key in missing if "pooler" not in key and not key.startswith("decoder.")]:
        raise ValueError(f"{name} has no weights for {min(needed)}. Use another --model.")


def require_vocabulary(name: str, tokenizer: Any) -> None:
    """Without its files, transformers builds a tokenizer to which every word is unknown."""
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ValueError(f"{name} has no vocabulary. Save its tokenizer in the same folder.")
