"""Hugging Face encoders and models: load them safely, run them, and recognise them again."""

from ._encoders import Encoder, encoded, load_encoder
from ._fingerprint import fingerprint, modality_of, probe_inputs
from ._load import (
    configure,
    has_modules,
    load_network,
    most_positions,
    pretrained,
    require_packages,
    require_vocabulary,
    sentence_transformer,
    token_limit,
    transformers_library,
)
